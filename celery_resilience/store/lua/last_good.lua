-- Keeps, or reads, the last good result of one call. ARGV[2] is the result to keep.
--
-- last_good:CALL  string  the result; it expires at its maximum age

local function main()
  local key = P .. 'last_good:' .. a.call
  if ARGV[2] then
    return call('SET', key, ARGV[2], 'PX', a.max_age)
  end
  return call('GET', key)
end

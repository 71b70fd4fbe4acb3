-- include: letters
-- Returns {entry, the letter's index, whether it is uncertain} for up to a.count entries of
-- letter_names that start with a.prefix and follow a.after.

local function main()
  local from = a.after and '(' .. a.after or '[' .. a.prefix
  local found = {}
  local entries = call('ZRANGEBYLEX', P .. 'letter_names', from, '(' .. a.prefix .. '\255',
    'LIMIT', 0, a.count)
  for i, entry in ipairs(entries) do
    local id = entry:sub(2)
    while id:find('\0', 1, true) do
      id = id:sub(id:find('\0', 1, true) + 1)
    end
    local v = call('HMGET', letters.key(id), 'index', 'uncertain')
    found[i] = {entry, v[1], v[2]}
  end
  return found
end

-- include: audit
-- Erases those of a.letters, {id, run, replay}, that are unchanged and in no doubt.
-- Returns 1 for each that is gone, and how many of them this call removed.
--
-- letters_expired  string  how many letters retention has removed

local function main()
  run_even_if_full()
  local verdicts, removed = {}, {}
  for i, seen in ipairs(a.letters) do
    local id = seen[1]
    if is_unchanged(seen) and #effects.doubts(id) == 0 then
      letters.resolve(id)
      effects.unpin(id, a.key_ttl)
      removed[#removed + 1] = id
    end
    verdicts[i] = letters.exists(id) and 0 or 1
  end
  audit.record(removed)
  if a.operation.action == 'expire' then
    call('INCRBY', P .. 'letters_expired', #removed)
  end
  return {verdicts, #removed}
end

-- include: effects
-- Ends the leases of a.replay. The broker has a.published and a.untracked, and refused a.refused.
-- No worker will report on an untracked job, so its letter ends here.

local function let_go(id)
  local job = waiting.read(id)
  if job and job.line == a.replay then
    waiting.forget(id, job)
  end
  return call('HGET', letters.key(id), 'replay') == a.replay
end

local function main()
  run_even_if_full()
  for _, id in ipairs(a.published) do
    waiting.confirm(id, a.replay)
  end
  for _, id in ipairs(a.refused) do
    if let_go(id) and not waiting.has_line(id) then
      letters.reopen(id)
    end
  end
  for _, id in ipairs(a.untracked) do
    if let_go(id) then
      letters.resolve(id)
      effects.unpin(id, a.key_ttl)
    end
  end
end

-- include: waiting letters
-- Ends the leases of a.replay. The broker has a.published, and refused a.refused.

local function main()
  run_even_if_full()
  for _, id in ipairs(a.published) do
    waiting.confirm(id, a.replay)
  end
  for _, id in ipairs(a.refused) do
    local job = waiting.read(id)
    if job and job.line == a.replay then
      waiting.forget(id, job)
    end
    if call('HGET', letters.key(id), 'replay') == a.replay and not waiting.has_line(id) then
      letters.reopen(id)
    end
  end
end

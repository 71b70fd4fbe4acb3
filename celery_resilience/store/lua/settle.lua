-- include: stats effects once
-- Ends a run, and stores what comes next in the same step. ARGV: result, message, letter record.
--
-- a.next is one of
--   park     the job waits
--   letter   the job is dead
--   done     the job is over, and so is its letter
--   drop     the job was revoked; a letter stays
--   release  the message goes back to the broker
--
-- With a.yields, the ending says nothing about any other copy of the job, which is left alone.
-- With a.reports, the run only tells Celery of a letter that is already stored.
--
-- Returns {stored, uncertain, wake, held}. `stored` is 0 if another copy of the job carries on.

local function end_run()
  if a.effect then
    effects.finish(a.effect, a.token, ARGV[2], a.key_ttl)
  end
  if a.counts and is_new_batch(a.batch) then
    stats.add(a.gate, a.counts)
  end
  breaker.record(a.gate, a)
  if a.suspect then
    call('SREM', P .. 'starts:' .. a.job, a.token)
  end
  return runs.finish(a.token)
end

local function end_job()
  effects.end_turn(a.job)
  if a.suspect then
    call('DEL', P .. 'starts:' .. a.job)
  end
end

local function has_other_copy(job)
  local owns_letter = a.revived or call('HEXISTS', letters.key(a.job), 'replay') == 1
  return (job and job.line ~= a.line) or (letters.exists(a.job) and not owns_letter)
end

local function main()
  local keeps_job = a.next == 'park' or a.next == 'letter'
  if keeps_job then
    require_memory()
  else
    run_even_if_full()
  end
  local job = waiting.read(a.job)
  local repeated = (a.next == 'park' and job and job.line == a.park.line)
    or (a.next == 'letter' and letters.written_by(a.job, a.token))
  -- A message with no line is the job's first, or a replay, and takes over from any other copy.
  local superseded = (keeps_job or a.reports) and not repeated and job and a.line and job.line ~= a.line
  superseded = superseded or (a.yields and has_other_copy(job))
  local wake = not repeated and end_run()

  if not (repeated or superseded or a.next == 'release') then
    if job then
      waiting.forget(a.job, job)
    end
    if keeps_job then
      effects.repin(a.job)
      if a.revived then
        effects.forget_arguments(a.job)
      end
      for id, print in pairs(a.pins) do
        effects.pin(id, a.job, print)
      end
      if a.new_arguments then
        effects.forget_arguments(a.job)
      end
    end
    if a.next == 'park' then
      waiting.park(a.job, a.gate, a.park, ARGV[3])
    else
      end_job()
    end
    if a.next == 'letter' then
      letters.put(a.letter, a.token, ARGV[4], ARGV[3])
    elseif a.next == 'drop' and letters.exists(a.job) then
      letters.reopen(a.job)
    elseif not keeps_job then
      letters.resolve(a.job)
      effects.unpin(a.job, a.key_ttl, a.has_steps)
    end
  end

  local uncertain = a.next == 'letter' and not superseded and #effects.doubts(a.job) > 0
  if a.next == 'letter' and not superseded then
    letters.mark_uncertain(a.job, uncertain)
  end
  local held = a.outcome == 'failure' and call('SISMEMBER', P .. 'held', a.gate.circuit) or 0
  return {superseded and 0 or 1, uncertain and 1 or 0, wake and 1 or 0, held}
end

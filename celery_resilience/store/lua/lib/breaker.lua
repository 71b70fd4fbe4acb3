-- include: runs limits
-- One circuit breaker for each lane. A healthy lane has no state.
--
-- breaker:LANE  hash  while closed: recent (a digit a call, 1 = failed), streak, calls,
--                     last_job, last_call, other_call (the last failure of another job);
--                     while open: opened, until, answers, probing, probe (a run), offered
-- ramp:LANE     hash  start, used: paces the backlog after closing
-- held          set   circuits that are paused or not closed, so that workers ask before a run

local breaker = {}
local IDLE = 900000
local PROBE_OFFER, PROBE_LATE = 5000, 1000
-- The backlog returns at 10 jobs a second, and that rate doubles every second.
local RAMP_RATE, RAMP_DOUBLING, RAMP_LENGTH = 10, 1000, 12000

local function breaker_key(gate)
  return P .. 'breaker:' .. lane_of(gate.circuit, gate.partition)
end

-- Returns 'closed', 'open' or 'half_open', and for the last two the breaker's fields.
function breaker.state(gate)
  local till = gate.breaker and call('HGET', breaker_key(gate), 'until')
  if not till then
    return 'closed'
  end
  return now < tonumber(till) and 'open' or 'half_open', read_hash(breaker_key(gate))
end

function breaker.update_held(circuit)
  local tripped = call('HEXISTS', P .. 'breaker:' .. lane_of(circuit, ''), 'until') == 1
  call((tripped or limits.paused(circuit, '')) and 'SADD' or 'SREM', P .. 'held', circuit)
end

local function announce(gate, state)
  changes[#changes + 1] = {'breaker', state, gate.circuit, gate.partition}
  breaker.update_held(gate.circuit)
end

-- An open breaker of a partition lasts only while jobs come for it.
function breaker.keep(gate)
  if gate.partition ~= '' then
    call('PEXPIRE', breaker_key(gate), gate.breaker.open_for + IDLE)
  end
end

local function open(gate, answers, opened)
  local key = breaker_key(gate)
  call('DEL', key, P .. 'ramp:' .. lane_of(gate.circuit, gate.partition))
  call('HSET', key, 'opened', opened, 'until', now + gate.breaker.open_for, 'answers', answers)
  breaker.keep(gate)
  announce(gate, 'open')
end

function breaker.close(gate)
  local ramp = P .. 'ramp:' .. lane_of(gate.circuit, gate.partition)
  call('DEL', breaker_key(gate))
  if waiting.wake(gate.circuit, gate.partition) then
    call('HSET', ramp, 'start', now, 'used', 0)
    call('PEXPIRE', ramp, RAMP_LENGTH)
  end
  announce(gate, 'closed')
end

function breaker.probe_is_free(fields, ignore_offer)
  return not runs.alive(fields.probe) and (ignore_offer or now >= (tonumber(fields.offered) or 0))
end

-- The job that was picked is behind a backlog on the broker, so any job may probe in its place.
function breaker.offer_is_late(fields)
  return fields.offered and now >= fields.offered - PROBE_OFFER + PROBE_LATE
end

function breaker.offer_probe(gate)
  call('HSET', breaker_key(gate), 'offered', now + PROBE_OFFER)
end

function breaker.withdraw_offer(gate)
  call('HDEL', breaker_key(gate), 'offered')
  waiting.wake(gate.circuit, gate.partition)
end

function breaker.start_probe(gate, token)
  call('HSET', breaker_key(gate), 'probe', token)
  if call('HSETNX', breaker_key(gate), 'probing', 1) == 1 then
    announce(gate, 'half_open')
  end
end

-- How many waiting jobs the ramp lets go now; nil if there is no ramp.
function breaker.ramp_room(gate)
  local v = call('HMGET', P .. 'ramp:' .. lane_of(gate.circuit, gate.partition), 'start', 'used')
  if v[1] then
    local doublings = math.min(now - v[1], RAMP_LENGTH) / RAMP_DOUBLING
    return math.floor(RAMP_RATE * (2 ^ doublings - 1) / math.log(2)) + 1 - v[2]
  end
end

function breaker.use_ramp(gate, count)
  call('HINCRBY', P .. 'ramp:' .. lane_of(gate.circuit, gate.partition), 'used', count)
end

function breaker.count_answers(gate, count)
  local key = breaker_key(gate)
  local recent = gate.breaker and count > 0 and call('HGET', key, 'recent')
  if not recent then
    return
  end
  local window = gate.breaker.window
  recent = string.sub(recent .. string.rep('0', math.min(count, window)), -window)
  if string.find(recent, '1') then
    call('HSET', key, 'recent', recent, 'streak', 0)
    call('HINCRBY', key, 'calls', count)
  else
    call('DEL', key)
  end
end

local function count_failure(gate, job, fields)
  local key, rule = breaker_key(gate), gate.breaker
  local recent = string.sub((fields.recent or '') .. '1', -rule.window)
  local streak, calls = (fields.streak or 0) + 1, (fields.calls or 0) + 1
  local other = tonumber(fields.last_job ~= job and fields.last_call or fields.other_call)
  local _, failures = string.gsub(recent, '1', '')
  local in_a_row = streak >= rule.consecutive and other and calls - other < streak
  local too_many = failures >= rule.failure_ratio * rule.window - 1e-9
    and other and calls - other < rule.window
  if in_a_row or too_many then
    return open(gate, 0, now)
  end
  call('HSET', key, 'recent', recent, 'streak', streak, 'calls', calls,
    'last_job', job, 'last_call', calls, 'other_call', other or '')
  call('PEXPIRE', key, IDLE)
end

-- `run.outcome` is 'answer', 'failure', or nil if the run says nothing about the dependency.
function breaker.record(gate, run)
  if not (gate.breaker and run.outcome) then
    return
  end
  local key = breaker_key(gate)
  local fields = read_hash(key)
  if fields['until'] then
    if fields.probe ~= run.token then
      return -- it started before the breaker opened
    end
    call('HDEL', key, 'probe')
    if run.outcome == 'failure' then
      -- A job that always fails must not undo the answers that healthy jobs have got.
      open(gate, run.earlier_failures > 0 and fields.answers or 0, fields.opened)
    elseif call('HINCRBY', key, 'answers', 1) >= gate.breaker.probes then
      breaker.close(gate)
    end
  elseif run.outcome == 'answer' then
    breaker.count_answers(gate, fields.recent and 1 or 0)
  elseif run.earlier_failures < math.max(gate.breaker.consecutive, 5) then
    -- Past that, the failures say more about the job than about the dependency.
    count_failure(gate, run.job, fields)
  end
end

-- include: breaker budget
-- Picks the waiting jobs that may run now. Each visit does bounded work, however many wait.

local release = {jobs = {}, room = 0}
local MAX_BATCH_BYTES = 4 * 1024 * 1024
-- When to look again at what is held back, unless something wakes it first.
local SOON, LATER, DORMANT = 100, 1000, 300000
local batch_bytes = 0

-- A record that was evicted or deleted by hand must not stop the release of all other jobs.
function release.read(id, index)
  local job = waiting.read(id)
  if job and call('HEXISTS', P .. 'job:' .. id, 'message') == 1 then
    return job
  end
  call('ZREM', index, id)
end

-- Adds a job to the batch. `note` is 'probe', 'overdue' or ''.
function release.hand_out(id, job, note)
  local key = P .. 'job:' .. id
  if job.class then
    call('HSET', key, 'note', note, 'excused', waiting.excused_time(job))
    waiting.dequeue(id, job)
  end
  waiting.lease(id)
  local v = call('HMGET', key, 'message', 'note', 'excused')
  release.jobs[#release.jobs + 1] = {
    id, job.line, v[1], v[2] or '', tonumber(v[3]) or 0, job.due or now,
    job.circuit or nil, job.partition or nil,
  }
  batch_bytes = batch_bytes + #v[1]
  release.room = batch_bytes < MAX_BATCH_BYTES and release.room - 1 or 0
end

-- `allowance` is what the circuit's limits leave; nil for jobs that will not call the dependency.
local function take(gate, class, count, allowance, note)
  local queue, taken = wait_key(class.name, gate.circuit, gate.partition), 0
  for _, id in ipairs(count > 0 and due_members(queue, count) or {}) do
    local job = release.room > 0 and release.read(id, queue)
    if job then
      release.hand_out(id, job, note or '')
      taken = taken + 1
      if allowance then
        limits.reserve(gate, id)
      end
    end
  end
  if allowance then
    allowance.starts, allowance.started = allowance.starts - taken, allowance.started + taken
    if class.budgeted and not note then
      allowance.retries, allowance.retried = allowance.retries - taken, allowance.retried + taken
    end
  end
  return taken
end

local function offer_probe(gate, allowance)
  for _, class in ipairs(CLASSES) do
    if not class.ungated and take(gate, class, 1, allowance, 'probe') == 1 then
      return breaker.offer_probe(gate)
    end
  end
end

-- Releases up to `share` jobs of one lane and class. Returns the earliest time to look again.
local function visit_lane(gate, class, share, allowance)
  if limits.paused(gate.circuit, gate.partition) then
    return now + DORMANT
  end
  local state, fields = breaker.state(gate)
  if state == 'half_open' and allowance.starts > 0 and not class.ungated
    and breaker.probe_is_free(fields) then
    offer_probe(gate, allowance)
  end
  if class.ungated or (class.has_fallback and state ~= 'closed') then
    take(gate, class, share)
    return now + 1
  elseif state ~= 'closed' then
    breaker.keep(gate)
    return state == 'open' and math.min(tonumber(fields['until']), now + DORMANT) or now + LATER
  end

  local count = math.min(share, allowance.starts, class.budgeted and allowance.retries or share)
  if gate.per_partition and gate.partition ~= '' then
    local free = limits.free_slots(lane_of(gate.circuit, gate.partition), gate.per_partition)
    if free <= 0 then
      waiting.excuse(gate.circuit, gate.partition, now + RESERVATION + SOON)
      return now + RESERVATION
    end
    count = math.min(count, free)
  end
  local ramp = breaker.ramp_room(gate)
  if ramp and ramp <= 0 then
    return now + SOON / 2
  end
  local taken = take(gate, class, math.min(count, ramp or count), allowance)
  if ramp then
    breaker.use_ramp(gate, taken)
  end
  return now + 1
end

local function visit_class(gate, class, allowance)
  local lanes = lanes_key(class.name, gate.circuit)
  local room = class.ungated and release.room or math.min(release.room, allowance.starts)
  -- With no budget left a few lanes are still seen, since a probe needs none.
  if class.budgeted then
    room = math.min(room, math.max(allowance.retries, 5))
  end
  local partitions = room > 0 and due_members(lanes, room) or {}
  for _, partition in ipairs(partitions) do
    gate.partition = partition
    local earliest = visit_lane(gate, class, math.floor(room / #partitions), allowance)
    local due = lowest_score(wait_key(class.name, gate.circuit, partition))
    if due then
      -- A lane that has had its turn goes behind those that have not.
      call('ZADD', lanes, math.max(due, earliest), partition)
    else
      call('ZREM', lanes, partition)
    end
  end
end

local function allowance_of(gate)
  local starts, reopens = math.huge, now + LATER
  if gate.max_in_flight then
    starts = math.max(limits.free_slots(gate.circuit, gate.max_in_flight), 0)
  end
  if gate.interval and starts > 0 then
    local turns, opens = limits.turns(gate, 'release')
    if turns <= starts then
      starts, reopens = turns, math.min(opens + turns * gate.interval, reopens)
    end
  end
  return {starts = starts, reopens = math.ceil(reopens), retries = budget.left(gate), started = 0, retried = 0}
end

-- The classes that have jobs, the one that has waited longest for its turn first.
local function classes_by_turn(circuit)
  local found = {}
  for index, class in ipairs(CLASSES) do
    local turn = lowest_score(lanes_key(class.name, circuit))
    if turn then
      found[#found + 1] = {class = class, turn = turn, index = index}
    end
  end
  table.sort(found, function(x, y)
    return x.turn < y.turn or (x.turn == y.turn and x.index < y.index)
  end)
  return found
end

local function note_budget(circuit, empty)
  local key = P .. 'circuit:' .. circuit
  if (empty and call('HSETNX', key, 'budget_empty', 1) or call('HDEL', key, 'budget_empty')) == 1 then
    changes[#changes + 1] = {'budget', empty and 'empty' or 'available', circuit}
  end
end

-- Returns when to look at the circuit again; nil if no job waits in it.
local function visit(circuit)
  if limits.paused(circuit, '') then
    return call('EXISTS', P .. 'waiters:' .. circuit) == 1 and now + DORMANT or nil
  end
  local stored = call('HGET', P .. 'circuit:' .. circuit, 'gate')
  if not stored then
    return nil -- evicted; the next job that waits here writes it again
  end
  local gate = cjson.decode(stored)
  local allowance = allowance_of(gate)
  for _, entry in ipairs(classes_by_turn(circuit)) do
    visit_class(gate, entry.class, allowance)
  end
  budget.count(gate, 'r', allowance.retried)
  if gate.interval and allowance.started > 0 then
    limits.take_turns(gate, 'release', allowance.started)
  end

  local again
  for _, entry in ipairs(classes_by_turn(circuit)) do
    local turn, is_due = entry.turn, entry.turn <= now + 1
    if allowance.starts == 0 and not entry.class.ungated then
      turn = math.max(turn, allowance.reopens)
      if is_due then
        waiting.excuse(circuit, '', turn + SOON)
      end
    elseif allowance.retries == 0 and entry.class.budgeted then
      turn = math.max(turn, now + SOON)
      if is_due then
        note_budget(circuit, true)
      end
    end
    again = math.min(again or turn, turn)
  end
  if allowance.retries > 0 and release.room > 0 then
    note_budget(circuit, false)
  end
  return again
end

function release.visit_circuit(circuit)
  local again = visit(circuit)
  if again then
    call('ZADD', P .. 'circuits', again, circuit)
  else
    note_budget(circuit, false)
    call('ZREM', P .. 'circuits', circuit)
    call('DEL', P .. 'circuit:' .. circuit, P .. 'excused:' .. circuit)
  end
end

-- A job whose publish was never confirmed.
function release.visit_unconfirmed(id)
  local job = release.read(id, P .. 'releasing')
  if job then
    release.hand_out(id, job, '')
  end
end

-- A job whose time is up goes to a worker whatever holds it, to become a letter there.
function release.visit_overdue(id)
  local job = release.read(id, P .. 'overdue')
  if not job then
    return
  end
  local deadline = math.huge
  if job.deadline then
    local paused = limits.paused(job.circuit, job.partition)
    local excused = paused and math.max(now - job.since, now + LATER - job.deadline)
    deadline = job.deadline + (excused or waiting.excused_time(job))
  end
  local limit = math.min(deadline, job.expires or math.huge)
  if limit > now then
    call('ZADD', P .. 'overdue', math.max(limit, now + SOON), id)
  else
    release.hand_out(id, job, 'overdue')
    call('ZADD', P .. 'circuits', 'LT', now + LATER, job.circuit)
  end
end

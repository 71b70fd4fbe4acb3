-- Pauses, slots and rates.
--
-- pauses          hash    lane -> since when; the lane "circuit|" pauses the whole circuit
-- reserved:SCOPE  zset    released job -> until when a slot is kept for it
-- rate:CIRCUIT    hash    start, release: when the next job may start, or be released

local limits = {}
local RESERVATION = 5000
-- How far ahead of its rate a circuit may get. Releases stay behind starts, so that they are let in.
local BURST = {start = 100, release = 60}

function limits.paused(circuit, partition)
  local v = call('HMGET', P .. 'pauses', lane_of(circuit, ''), lane_of(circuit, partition))
  return v[1] or v[2]
end

-- Each limit on slots that applies to the gate, as {scope, size}.
function limits.pools(gate)
  local pools = {}
  if gate.max_in_flight then
    pools[1] = {gate.circuit, gate.max_in_flight}
  end
  if gate.per_partition and gate.partition ~= '' then
    pools[#pools + 1] = {lane_of(gate.circuit, gate.partition), gate.per_partition}
  end
  return pools
end

function limits.free_slots(scope, size, ignore_reserved)
  local reserved = ignore_reserved and 0 or call('ZCOUNT', P .. 'reserved:' .. scope, now, '+inf')
  return size - reserved - call('SCARD', P .. 'running:' .. scope)
end

function limits.reserve(gate, job)
  for _, pool in ipairs(limits.pools(gate)) do
    local key = P .. 'reserved:' .. pool[1]
    call('ZREMRANGEBYSCORE', key, '-inf', now)
    call('ZADD', key, now + RESERVATION, job)
    call('PEXPIRE', key, RESERVATION)
  end
end

function limits.unreserve(gate, job)
  for _, pool in ipairs(limits.pools(gate)) do
    call('ZREM', P .. 'reserved:' .. pool[1], job)
  end
end

local function next_turn(gate, stage)
  local v = call('HMGET', P .. 'rate:' .. gate.circuit, 'start', stage)
  return math.max(tonumber(v[1]) or 0, tonumber(v[2]) or 0, now)
end

-- How many jobs the rate lets through `stage` now, and when it will let one through.
function limits.turns(gate, stage)
  local opens = next_turn(gate, stage) - BURST[stage]
  return math.max(math.floor((now - opens) / gate.interval) + 1, 0), math.ceil(opens)
end

function limits.take_turns(gate, stage, count)
  local key, turn = P .. 'rate:' .. gate.circuit, next_turn(gate, stage) + count * gate.interval
  call('HSET', key, stage, string.format('%.3f', turn))
  call('PEXPIRE', key, math.ceil(turn - now) + 1000)
end

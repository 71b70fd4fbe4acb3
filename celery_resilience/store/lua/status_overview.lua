-- include: registry
-- Returns {now, circuits with counts, circuits with waiting jobs, pauses, workers}.

local function main()
  return {
    now,
    call('SMEMBERS', P .. 'stats'),
    call('ZRANGE', P .. 'circuits', 0, -1),
    call('HGETALL', P .. 'pauses'),
    registry.read(),
  }
end

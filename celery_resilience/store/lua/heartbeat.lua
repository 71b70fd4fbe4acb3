-- include: runs registry
-- Renews one worker's runs and frees those of dead workers. Returns the held circuits.

local function main()
  run_even_if_full()
  local resumed = runs.resumed_at()
  call('HSET', P .. 'heartbeat', 'last', now, 'resumed', resumed)
  for _, token in ipairs(a.tokens) do
    call('ZADD', P .. 'runs', 'XX', now, token)
  end
  if now - resumed >= SHORT_LEASE then
    local lapsed = call('ZRANGEBYSCORE', P .. 'runs', '-inf', now - RUN_LEASE, 'LIMIT', 0, 200)
    for _, token in ipairs(lapsed) do
      runs.finish(token)
    end
  end
  registry.update(a.unlist, a.list)
  return call('SMEMBERS', P .. 'held')
end

-- Add a binding to each of KEYS, even on a full Redis (see keys.lua), so that a worker can start.
for _, bindings in ipairs(KEYS) do
  redis.call('SREM', bindings, '')
  redis.call('SADD', bindings, ARGV[1])
end

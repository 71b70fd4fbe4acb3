-- Carry out (receipt, fate) pairs: 'ack', 'keep', or a fate of put_back.
-- An owner that is leaving also returns all that it does not name, such as the messages of a take
-- whose reply was lost, and is forgotten once it holds nothing.
local leaving = ARGV[3] == '1'
local held, fates = key('held', me), {}

redis.call('HDEL', held, '')
if leaving then
  for _, receipt in ipairs(redis.call('HKEYS', held)) do fates[receipt] = 'return' end
end
for i = 4, #ARGV, 2 do
  local receipt, fate = ARGV[i], ARGV[i + 1]
  if fate == 'ack' then redis.call('HDEL', held, receipt) end
  fates[receipt] = fate ~= 'ack' and fate ~= 'keep' and fate or nil
end
put_back(held, fates)

if leaving and redis.call('EXISTS', held) == 0 then
  forget(me)
  if redis.call('EXISTS', owners) == 0 then redis.call('DEL', clock) end
end
return 1

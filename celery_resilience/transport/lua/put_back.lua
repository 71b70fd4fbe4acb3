-- Return held messages to the lists they came from.

-- cjson would round numbers and turn [] into {}, so the flag is spliced into the text, and cjson
-- only checks that the splice landed in properties.delivery_info.
local SPLICES = {
  {'"redelivered"%s*:%s*%a+', '"redelivered": true'},
  {'"delivery_info"%s*:%s*{', '"delivery_info": {"redelivered": true, '},
  {'"delivery_info"%s*:%s*{%s*}', '"delivery_info": {"redelivered": true}'},
  {'"delivery_info"%s*:%s*null', '"delivery_info": {"redelivered": true}'},
  {'"properties"%s*:%s*{', '"properties": {"delivery_info": {"redelivered": true}, '},
}
local MAX_TRIES = 20

local function is_flagged(item)
  -- Python writes lone surrogates, which cjson refuses.
  local ok, flag = pcall(function()
    return cjson.decode((item:gsub('\\u[dD]', '\\u0'))).properties.delivery_info.redelivered
  end)
  return ok and flag == true
end

local function flagged(item)
  if is_flagged(item) then return item end
  for _, splice in ipairs(SPLICES) do
    local first, last = 0, 0
    for _ = 1, MAX_TRIES do
      first, last = item:find(splice[1], last + 1)
      if not first then break end
      local edited = item:sub(1, first - 1) .. splice[2] .. item:sub(last + 1)
      if is_flagged(edited) then return edited end
    end
  end
  return item
end

-- `fates` maps a receipt to 'return' (front), 'redeliver' (front, flagged) or 'requeue' (back,
-- flagged). A message whose list cannot be written to stays held. Gives the number put back.
local function put_back(held, fates)
  local entries = {}
  for receipt in pairs(fates) do
    local number, list = receipt:match('^(%d+):(.*)$')
    entries[#entries + 1] = {number = tonumber(number), list = list, receipt = receipt}
  end
  table.sort(entries, function(a, b) return a.number > b.number end)
  local count = 0
  for _, entry in ipairs(entries) do
    local item, fate = redis.call('HGET', held, entry.receipt), fates[entry.receipt]
    if item then
      local push = fate == 'requeue' and 'LPUSH' or 'RPUSH'
      local length = redis.pcall(push, entry.list, fate == 'return' and item or flagged(item))
      if type(length) == 'number' then count = count + redis.call('HDEL', held, entry.receipt) end
    end
  end
  return count
end

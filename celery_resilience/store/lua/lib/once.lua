-- Counts are not safe to add twice, so each batch is numbered.
--
-- batch:SENDER  string  the last batch that the sender added

local function is_new_batch(batch)
  return call('SET', P .. 'batch:' .. batch.sender, batch.number, 'PX', 60000, 'GET')
    ~= tostring(batch.number)
end

-- How many jobs of a circuit wait in the store.

local function main()
  return call('ZCARD', P .. 'since:' .. a.circuit)
end

-- include: stats once
-- Adds one process's counts. It also shows whether the store takes writes.

local function main()
  require_memory()
  if is_new_batch(a.batch) then
    for _, entry in ipairs(a.entries) do
      stats.add(entry.gate, entry.counts)
    end
  end
end

-- The workers that are running.
--
-- workers  zset  a worker's description (JSON) -> when it was last seen

local registry = {}
local LISTING_LIFE = 15000

-- Either description may be nil.
function registry.update(old, new)
  if old and old ~= new then
    call('ZREM', P .. 'workers', old)
  end
  if new then
    call('ZADD', P .. 'workers', now, new)
    call('ZREMRANGEBYSCORE', P .. 'workers', '-inf', now - LISTING_LIFE)
    call('PEXPIRE', P .. 'workers', LISTING_LIFE)
  end
end

-- Each description, followed by when it was last seen.
function registry.read()
  return call('ZRANGEBYSCORE', P .. 'workers', now - LISTING_LIFE, '+inf', 'WITHSCORES')
end

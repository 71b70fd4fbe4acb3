-- include: effects
-- Records how one effect of a run ended. ARGV[2] is its result.
-- With a.job, that job has succeeded at its first delivery, and held nothing but this key.

local function main()
  run_even_if_full()
  effects.finish(a.effect, a.token, ARGV[2], a.key_ttl, a.job)
  if a.job then
    call('ZREM', P .. 'runs', a.token)
    letters.resolve(a.job)
    effects.unpin(a.job, a.key_ttl)
  end
end

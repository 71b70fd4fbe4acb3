-- include: effects
-- Records how one effect of a run ended. ARGV[2] is its result.

local function main()
  run_even_if_full()
  effects.finish(a.effect, a.token, ARGV[2], a.key_ttl)
end

-- include: effects
-- How many of a job's effects are possibly applied.

local function main()
  return #effects.doubts(a.job)
end

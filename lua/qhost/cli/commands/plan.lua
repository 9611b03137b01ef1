local planner = require "qhost.plan"
local usage = require "qhost.usage"

---@param text string
---@return number
local function parse_gib(text)
  local gib = tonumber(text) or 0
  if not (gib > 0 and gib < math.huge) then
    usage.fail("--gpu-memory takes a number of GiB, got '%s'", text)
  end
  return gib
end

---@type qhost.Command
return {
  usage = "MODEL [--ranks N] [--parallel ...] [--gpu-memory GiB] [--family FILE] [--json] [--rehearse] [key=value ...]",
  summary = "the memory that each rank needs, and its speed",
  operands = 1,
  settings = planner.SETTINGS,
  flags = { ["--gpu-memory"] = parse_gib, ["--family"] = tostring, ["--json"] = true, ["--rehearse"] = true },
  run = function(operands, parsed, settings)
    planner.show(operands[1], {
      ranks = parsed.ranks,
      parallel = parsed.parallel,
      gpu_memory = parsed.flags["--gpu-memory"],
      family = parsed.flags["--family"],
      json = parsed.flags["--json"],
      rehearse = parsed.flags["--rehearse"],
    }, settings)
  end,
}

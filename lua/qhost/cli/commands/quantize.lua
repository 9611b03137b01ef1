local usage = require "qhost.usage"

---@param text string
---@return string[]
local function parse_modules(text)
  local names = usage.split_at_commas(text)
  for _, name in ipairs(names) do
    if name == "" then usage.fail("--modules takes names joined by commas, got '%s'", text) end
  end
  return names
end

---@type qhost.Command
return {
  usage = "SRC DST [--modules a,b,c] [--family FILE]",
  summary = "write a bf16 or FP8 checkpoint as NVFP4, in ModelOpt's layout",
  operands = 2,
  flags = { ["--modules"] = parse_modules, ["--family"] = tostring },
  run = function(operands, parsed)
    require("qhost.model").quantize(
      operands[1],
      operands[2],
      { modules = parsed.flags["--modules"], family = parsed.flags["--family"] }
    )
  end,
}

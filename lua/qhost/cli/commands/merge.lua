local usage = require "qhost.usage"

---@param text string
---@return string
local function parse_dtype(text)
  if text ~= "bf16" and text ~= "f32" then usage.fail("--dtype must be bf16 or f32, got '%s'", text) end
  return text
end

---@type qhost.Command
return {
  usage = "MODEL ADAPTER DST [--dtype bf16|f32] [--family FILE]",
  summary = "write the two as one plain checkpoint",
  operands = 3,
  flags = { ["--dtype"] = parse_dtype, ["--family"] = tostring },
  run = function(operands, parsed)
    require "qhost.model.merge"(
      operands[1],
      operands[2],
      operands[3],
      parsed.flags["--dtype"] or "bf16",
      parsed.flags["--family"]
    )
  end,
}

local inspect = require "qhost.inspect"
local usage = require "qhost.usage"

---@type qhost.Command
return {
  usage = "RUN_DIR ... [--out FILE]",
  summary = "write a run's page, or overlay several runs",
  operands = 1,
  more_operands = true,
  flags = {
    ["--out"] = function(path) return path ~= "" and path or usage.fail "--out needs a file's path" end,
  },
  run = function(operands, parsed)
    print(inspect.plain(require("qhost.report").make(operands, parsed.flags["--out"])))
  end,
}

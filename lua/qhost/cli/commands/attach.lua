---@type qhost.Command
return {
  usage = "RUN_DIR",
  summary = "open the REPL inside a running job",
  operands = 1,
  run = function(operands) return require("qhost.attach.client").run(operands[1]) end,
}

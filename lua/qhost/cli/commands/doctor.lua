---@type qhost.Command
return {
  usage = "[--ranks N]",
  summary = "describe this machine, and check its GPUs and collectives",
  operands = 0,
  run = function(_, parsed) return require "qhost.doctor"(parsed.device, parsed.ranks) and 0 or 1 end,
}

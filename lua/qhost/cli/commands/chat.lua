local editor = require "qhost.native.editor"
local inference = require "qhost.model.inference"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local render = require "qhost.data.render"
local subject = require "qhost.cli.subject"

---@return fun(): string? next_line from a terminal, with editing, or from a pipe
local function open_input()
  local terminal = editor.open()
  if not terminal then return io.stdin:lines() end
  print "Each line is a message. /new starts another chat, and Ctrl-D leaves."
  return function()
    interrupt.set_action "ignore"
    local line, interrupted = terminal:read("> ", function() return "", "" end)
    interrupt.set_action "exit"
    return line or interrupted and "" or nil
  end
end

---@param text string
local function show(text)
  io.stdout:write(inspect.plain(text))
  io.stdout:flush()
end

---@type qhost.Command
return {
  usage = "MODEL [adapter=DIR] [key=value ...]",
  summary = "talk to it, a message a line",
  operands = 1,
  settings = subject.settings {},
  run = function(operands, parsed, cfg)
    if parsed.ranks then ranks.launch(parsed.ranks, parsed.device) end
    local sampler, model = subject.load(operands[1], cfg)
    local encoding = { tokenizer = model.tokenizer, chat = true, variables = cfg.template_variables or nil }
    local function new_chat() return { cfg.system and { role = "system", content = cfg.system } or nil } end
    local messages, turns = new_chat(), 0
    for line in open_input() do
      line = line:gsub("\r$", "")
      if line == "/new" then
        messages = new_chat()
      elseif line:find "%S" then
        messages[#messages + 1], turns = { role = "user", content = line }, turns + 1
        local sampling = {
          max_tokens = cfg.max_tokens,
          temperature = cfg.temperature,
          top_p = cfg.top_p,
          seed = cfg.seed + turns,
        }
        local text, finish =
          inference.stream(model, sampler, render.chat(encoding, {}, messages, true).tokens, sampling, show)
        messages[#messages + 1] = { role = "assistant", content = text }
        show "\n"
        if finish == "length" then progress.say(("(cut off at max_tokens=%d)"):format(cfg.max_tokens)) end
      end
    end
  end,
}

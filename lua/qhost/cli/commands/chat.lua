local editor = require "qhost.native.editor"
local inference = require "qhost.model.inference"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local json = require "qhost.json"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local render = require "qhost.data.render"
local reply = require "qhost.reply"
local trained_model = require "qhost.cli.trained_model"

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

---@param file file*
---@param text string
local function show(file, text)
  file:write(inspect.plain(text))
  file:flush()
end

---Streams a reply's content to standard output, and its reasoning and calls to standard error.
---@param model qhost.Model
---@param sampler qhost.Policy|qhost.Model
---@param prompt integer[]
---@param sampling qhost.SampleOptions
---@return qhost.Message
local function answer(model, sampler, prompt, sampling)
  local form, given, is_thinking =
    reply.form(model.tokenizer, prompt, {}), { content = "", calls = {} }, false
  local finish = inference.stream(model, sampler, prompt, sampling, function(text, is_whole)
    local now = reply.read(text, form, is_whole)
    local reasoning = (now.reasoning or ""):sub(#(given.reasoning or "") + 1)
    local content = now.content:sub(#given.content + 1)
    if reasoning ~= "" then show(io.stderr, (is_thinking and "" or "(thinking: ") .. reasoning) end
    is_thinking = is_thinking or reasoning ~= ""
    if is_thinking and (content ~= "" or is_whole) then
      show(io.stderr, ")\n")
      is_thinking = false
    end
    show(io.stdout, content .. (is_whole and "\n" or ""))
    given = now
  end)
  for _, call in ipairs(given.is_malformed and {} or given.calls) do
    progress.sayf("(it calls %s with %s, but this chat has no tools)", call.name, json.encode(call.arguments))
  end
  if finish == "length" then progress.sayf("(cut off at max_tokens=%d)", sampling.max_tokens) end
  return { role = "assistant", content = given.content, reasoning_content = given.reasoning }
end

---@type qhost.Command
return {
  usage = "MODEL [adapter=DIR] [key=value ...]",
  summary = "talk to it, a message a line",
  operands = 1,
  settings = trained_model.settings {},
  run = function(operands, parsed, cfg)
    if parsed.ranks then ranks.launch(parsed.ranks, parsed.device) end
    local sampler, model = trained_model.load(operands[1], cfg)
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
        local message = answer(model, sampler, render.chat(encoding, {}, messages, true).tokens, sampling)
        messages[#messages + 1] = message
      end
    end
  end,
}

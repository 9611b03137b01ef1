-- Reading reasoning and tool calls out of what a model wrote, whole and as a stream.
local calls = require "qhost.reply.calls"
local json = require "qhost.json"
local reply = require "qhost.reply"
local t = require "tests.lua.testing"

local SCHEMAS = {
  f = { properties = { s = { type = "string" }, n = { type = "integer" }, b = { type = "boolean" } } },
}
local WANTED = { { name = "f", arguments = { s = "12", n = 12, b = true } } }
local function deepseek(body)
  return ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"):format(
    body
  )
end
local FORMS = {
  qwen3 = '<tool_call>\n{"name": "f", "arguments": {"s": "12", "n": 12, "b": true}}\n</tool_call>',
  quoted = [[<tool_call>{"name": "f", "arguments": "{\"s\": \"12\", \"n\": 12, \"b\": true}"}</tool_call>]],
  granite = '<|tool_call|>[{"name": "f", "arguments": {"s": "12", "n": 12, "b": true}}]',
  unclosed = '<tool_call>[{"arguments": {"s": "12", "n": 12, "b": true}, "name": "f"}]',
  glm = "<tool_call>f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>n</arg_key><arg_value>12</arg_value>"
    .. "\n<arg_key>b</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
  qwen3_5 = "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n"
    .. "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
  deepseek_v3 = deepseek 'function<｜tool▁sep｜>f\n```json\n{"s": "12", "n": 12, "b": true}\n```',
  deepseek_v3_1 = deepseek 'f<｜tool▁sep｜>{"s": "12", "n": 12, "b": true}',
}

local function parse(text, is_reasoning, call_form)
  local form = { start = "", separates_reasoning = true, is_reasoning = is_reasoning, schemas = SCHEMAS }
  form.calls = call_form or calls.tagged
  return reply.read(text, form, true)
end

for name, form in pairs(FORMS) do
  t.test("reads the form " .. name, function()
    local text = "<think>\nhm " .. form .. "</think>\n\nLet me see.\n" .. form
    t.equal(parse(text, false), { reasoning = "hm " .. form, content = "Let me see.", calls = WANTED })
    t.equal(#parse("a</think>" .. form .. "\n" .. form, true).calls, 2)
    t.equal(parse(form, true), { reasoning = form, content = "", calls = {} })
  end)

  t.test("no part of the form " .. name .. " passes for another call", function()
    for size = 1, #form - 1 do
      local call = parse(form:sub(1, size), false).calls[1]
      if call and not call.fault then t.equal(call, WANTED[1]) end
    end
  end)
end

t.test("values keep their tags, lines and spaces", function()
  local function value(text) return parse(text).calls[1].arguments.s end
  t.equal(value [[<tool_call>{"name":"f","arguments":{"s":"</tool_call>\"}"}}</tool_call>]], '</tool_call>"}')
  t.equal(value "<tool_call>f<arg_key>s</arg_key><arg_value> a<b\n</arg_value></tool_call>", " a<b\n")
  t.equal(value "<tool_call><function=f><parameter=s>\n\n a\n\n</parameter></function></tool_call>", "\n a\n")
  t.equal(value "<tool_call><function=f><parameter=s>\n</parameter></function></tool_call>", "")
end)

t.test("a malformed call says why", function()
  for text, why in pairs {
    ["<tool_call>{'name': 'f'}</tool_call>"] = "not valid JSON",
    ['<tool_call>{"arguments": {}}</tool_call>'] = '"name"',
    ['<tool_call>{"name": "f", "arguments": [1]}</tool_call>'] = "must be an object",
    ["<|tool_call|>[]"] = '"name"',
    ["<tool_call></tool_call>"] = "names no tool",
    ["<tool_call>f"] = "no </tool_call>",
    ["<tool_call>f x=1</tool_call>"] = "no argument",
    ["<tool_call>f<arg_key>s</arg_key><arg_value>1</tool_call>"] = "no </arg_value>",
    ["<tool_call>f" .. ("<arg_key>s</arg_key><arg_value>1</arg_value>"):rep(2) .. "</tool_call>"] = "twice",
    [deepseek "f"] = "names no tool",
    [deepseek "f<｜tool▁sep｜>{"] = "not valid JSON",
    ["<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}"] = "not closed",
  } do
    t.raises(why, error, parse(text).calls[1].fault)
  end
end)

t.test("Llama's bare JSON is a call only from such a model, and only if it looks like one", function()
  local bare = '{"name": "f", "parameters": {"s": "12", "n": 12, "b": true}}'
  for _, text in ipairs { bare, "<|python_tag|>" .. bare, '{"type": "function", ' .. bare:sub(2) } do
    t.equal(parse(text, false, calls.bare), { content = "", calls = WANTED })
    t.equal(parse(text, false), { content = text, calls = {} })
  end
  t.equal(parse(bare .. "; " .. bare, false, calls.bare).calls, { WANTED[1], WANTED[1] })
  for _, answer in ipairs { '{"name": "Ada", "born": 1815}', "Write " .. bare } do
    t.equal(parse(answer, false, calls.bare), { content = answer, calls = {} })
  end
  for _, broken in ipairs { bare:sub(1, -2), "<|python_tag|>f(12)" } do
    t.raises("not valid JSON", error, parse(broken, false, calls.bare).calls[1].fault)
  end
end)

t.test("what a stream has given never changes", function()
  local PIECES = {
    "<think>",
    "</think>",
    " ",
    "\n",
    "a",
    "<",
    "<tool_call>",
    "</tool_call>",
    FORMS.granite,
    FORMS.glm,
    FORMS.deepseek_v3,
    "<|python_tag|>",
    '{"name": "f"}',
  }
  math.randomseed(1)
  for _ = 1, 1000 do
    local text = ""
    for _ = 1, math.random(6) do
      text = text .. PIECES[math.random(#PIECES)]
    end
    local form = { start = "", separates_reasoning = math.random(4) > 1, is_reasoning = math.random(3) == 1 }
    form.schemas = math.random(2) == 1 and SCHEMAS or nil
    form.calls = math.random(3) == 1 and calls.bare or calls.tagged
    local given = { content = "" }
    for size = 0, #text + 1 do
      local now = reply.read(text:sub(1, size), form, size > #text)
      for _, part in ipairs { "reasoning", "content" } do
        local before = given[part] or ""
        assert((now[part] or ""):sub(1, #before) == before, json.encode { text, size })
      end
      given = now
    end
    if not (form.schemas or given.reasoning) then t.equal(given.content, text) end
  end
end)

t.finish()

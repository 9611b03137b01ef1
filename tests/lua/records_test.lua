-- Records in the shapes in which data sets ship, and what each of them teaches or asks.
local files = require "qhost.files"
local json = require "qhost.json"
local older_run = require "qhost.older_run"
local progress = require "qhost.progress"
local q = require "qhost"
local t = require "tests.lua.testing"
local tokenizers = require "qhost.tokenizer"

local path, said = t.folder() .. "/data", ""
rawset(progress, "say", function(text) said = said .. text .. "\n" end)

-- A tokenizer whose template writes `content` for each message, and `cue` after the generation prompt.
local function with_template(content, cue)
  local folder = t.folder()
  tokenizers.write_byte_level(folder)
  local frame = "{%% for m in messages %%}<|{{ m.role }}|>%s{{ '<|end|>' if m.role == 'assistant' }}{%% endfor %%}"
    .. "{%% if add_generation_prompt %%}<|assistant|>%s{%% endif %%}"
  t.write(folder .. "/chat_template.jinja", frame:format(content, cue or ""))
  return assert(tokenizers.load(folder)), folder
end
local plain = with_template "{{ m.content if m.content is string }}"

-- A sequence's text, with each trained stretch between « and ».
local function show(sequence)
  local parts, mask = {}, sequence.mask or {}
  for i, id in ipairs(sequence.tokens) do
    local starts, ends = mask[i] == 1 and mask[i - 1] ~= 1, mask[i] == 1 and mask[i + 1] ~= 1
    parts[i] = (starts and "«" or "")
      .. (id < 256 and string.char(id) or plain:decode { id })
      .. (ends and "»" or "")
  end
  return table.concat(parts)
end

local function encode(kind, text, opts, tokenizer, columns)
  local records =
    q.data.read(t.write(path, type(text) == "table" and json.encode(text) or text), { columns = columns })
  return q.data[kind](tokenizer or plain, records, opts)[1]
end
local function taught(...) return show(encode("sequences", ...)) end
local function user(content) return { role = "user", content = content } end
local function assistant(content) return { role = "assistant", content = content } end

t.test("a question's prompt never holds its solution", function()
  local calling = { user "q", assistant "calling", { role = "tool", content = "42" }, assistant "It is 42." }
  for _, record in ipairs {
    { problem = "q", solution = "6 * 7", answer = 42, messages = { user "q", assistant "42" } },
    { problem = "q", solution = "So \\boxed{42}." },
    { messages = calling },
    { conversations = { { from = "human", value = "q" }, { from = "gpt", value = "#### 42" } } },
    { prompt = { user "q" }, reward_model = { ground_truth = "42", style = "rule" }, data_source = "x" },
    { question = "q", ground_truth = { 42 } },
    { prompt = "q", response = "\\boxed{41}", ground_truth = "42" },
    { problem = "q", answer = " ", solution = "\\boxed{42}" },
    { prompt = "q", completion = { assistant "\\boxed{42}" } },
    { input = "q", target = 42 },
    { prompt = "q", label = "42" },
    "prompt,reward_model\n\"[{'role': 'user', 'content': 'q'}]\",{'ground_truth': '42'}\n",
  } do
    local question = encode("questions", record)
    t.equal({ show(question), question.reference }, { "<|user|>q<|assistant|>", "42" })
  end
  local nested =
    encode("questions", { A = { b = { c = "q" } }, d = { e = 1 } }, nil, nil, "prompt=a.b.c,answer=d.e")
  t.equal({ nested.prompt, nested.answer }, { "q", "1" })
end)

t.test("an answer keeps the digits that a Lua number would lose", function()
  for _, number in ipairs { "1e25", "12345678901234567891" } do
    t.equal(encode("questions", ('{"prompt": "q", "answer": %s}'):format(number)).answer, number)
    t.equal(
      encode("questions", ('{"prompt": "q", "v": %s}'):format(number), nil, nil, "answer=v").answer,
      number
    )
  end
end)

t.test("columns that leave no trace in the tokens are named", function()
  said = ""
  encode(
    "questions",
    { Q = "q", choices = { "a" }, meta = { gold = "A" } },
    nil,
    nil,
    "prompt=q,answer=meta.gold"
  )
  taught { question = "q", Complex_CoT = "t", response = "a", label = false }
  taught { prompt = "q", completion = "a", tools = "search" }
  encode("questions", "prompt;answer\nq;12.000\n")
  assert(said:find "only a reward can read them: choices\n.*aren't used: Complex_CoT, label\n", said)
  assert(said:find "'tools' is ignored.*12.000 is read as 12", said)
end)

t.test("empty documents are left out, and counted", function()
  said = ""
  t.equal(taught '{"text": ""}\n{"text": "ab"}', "a«b<|end|>»")
  assert(said:find "1 of 2 examples are empty", said)
  t.raises("1 of 1 examples are empty", taught, '{"text": ""}')
end)

t.test("a chat may be spread over several columns", function()
  local want = "<|system|>s<|user|>q<|assistant|>«a<|end|>»"
  t.equal(taught { system_message = "s", messages = { user "q" }, response = "a" }, want)
  t.equal(taught { system = { { type = "text", text = "s" } }, input = "q", output = "a" }, want)
  t.equal(
    taught { history = { user "p", assistant "b" }, query = "q", response = "a" },
    "<|user|>p<|assistant|>b<|end|><|user|>q<|assistant|>«a<|end|>»"
  )
end)

t.test("calls and tools are read in their other forms", function()
  local tokenizer =
    with_template "{{ tools[0].function.name if loop.first }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
  local call, tool = { name = "f", arguments = { x = 1 } }, { name = "T" }
  for _, case in ipairs {
    { "function_call", call, "functions", { tool } },
    { "tool_calls", { call }, "tools", tool },
    { "tool_calls", json.encode { { ["function"] = call } }, "tools", { json.encode(tool) } },
  } do
    local chat =
      { user "q", { role = "assistant", [case[1]] = case[2] }, { role = "function", content = "4" } }
    t.equal(
      taught({ messages = chat, [case[3]] = case[4] }, nil, tokenizer),
      '<|user|>Tq<|assistant|>«f{"x": 1}<|end|>»<|tool|>4'
    )
  end
end)

t.test("a pair's prompt is whole, appears once, and isn't taught", function()
  local system, earlier = { role = "system", content = "s" }, "<|user|>p<|assistant|>x<|end|>"
  local call = { role = "assistant", content = "x", tool_calls = { { name = "f", arguments = "{}" } } }
  local function after(...) return { chosen = { ... }, rejected = { ... } } end
  for _, case in ipairs {
    { "<|system|>s", "prompt", { system, user "q" } },
    { earlier, "prompt", { user "p", assistant "x" } },
    { earlier, "prompt", { user "p", assistant "x", user "q" } },
    { "", "prompt", "q" },
    { earlier, "id", 1, after(user "p", call) },
  } do
    local record = case[4] or after()
    for side, reply in pairs { chosen = "a", rejected = "b" } do
      table.insert(record[side], user "q")
      table.insert(record[side], assistant(reply))
    end
    record[case[2]] = case[3]
    t.equal(show(encode("preferences", record).chosen), case[1] .. "<|user|>q<|assistant|>«a<|end|>»")
  end
  for _, record in ipairs {
    { input = "q", chosen = "The a", rejected = "The b" },
    { messages = { user "q", assistant "The a" }, chosen = "The a", rejected = "The b" },
    { prompt = "q", chosen = "Human: q\n\nAssistant: The a", rejected = "Human: q\n\nAssistant: The b" },
  } do
    t.equal(show(encode("preferences", record).rejected), "<|user|>q<|assistant|>«The b<|end|>»")
  end
end)

t.test("missing and unreadable references are counted", function()
  said = ""
  local proof = json.encode { prompt = "q", answer = ("By induction it holds.\n"):rep(20) }
  local question = encode("questions", '{"prompt": "q"}\n{"prompt": "q", "answer": {"tests": []}}\n' .. proof)
  t.equal({ question.answer, question.prompt }, { nil, "q" })
  assert(said:find "2 of 3 examples have no answer.*data:1\n1 of 3 examples .* can't read .*data:3\n", said)
  t.raises("data:1 has no answer", q.reward.answer(), { text = "1" }, question)
end)

t.test("a system prompt comes from the record or the caller", function()
  local record = { system = "s", prompt = "q", answer = 1 }
  t.equal(show(encode("questions", record)), "<|system|>s<|user|>q<|assistant|>")
  t.equal(show(encode("questions", record, { system = "t" })), "<|system|>t<|user|>q<|assistant|>")
  t.equal(show(encode("questions", record, { chat = false })), "s\n\nq")
  local pair = encode(
    "preferences",
    { system = "s", chosen = { user "q", assistant "a" }, rejected = { user "q", assistant "b" } }
  )
  t.equal(show(pair.rejected), "<|system|>s<|user|>q<|assistant|>«b<|end|>»")
end)

t.test("a template's variables come from the caller, and then from the record", function()
  local tokenizer, opts =
    with_template("{{ m.content }}", "{{ enable_thinking }}{{ x }}"),
    { variables = { enable_thinking = true, x = 1 } }
  t.equal(show(encode("questions", { prompt = "q" }, opts, tokenizer)), "<|user|>q<|assistant|>True1")
  local record = { prompt = "q", chat_template_kwargs = { enable_thinking = false, x = json.null } }
  t.equal(show(encode("questions", record, opts, tokenizer)), "<|user|>q<|assistant|>False1")
  encode("questions", record)
  assert(said:find "never reads 'enable_thinking'" and not said:find "never reads 'x'", said)
end)

t.test("text parts are joined, and other parts refused", function()
  local parts = { { type = "text", text = "a" }, { type = "output_text", text = "b" }, "c" }
  t.equal(taught { messages = { user(parts), assistant(parts) } }, "<|user|>abc<|assistant|>«abc<|end|>»")
  local thoughts = { { type = "thinking", thinking = "x" }, { type = "thinking", thinking = "y" }, "a" }
  t.equal(
    taught(
      { messages = { user "q", assistant(thoughts) } },
      nil,
      with_template "{{ m.reasoning_content }}{{ m.content }}" or nil
    ),
    "<|user|>q<|assistant|>«x\nya<|end|>»"
  )
  t.raises(
    "part 1 is of the type 'image'",
    taught,
    { messages = { user { { type = "image" } }, assistant "a" } }
  )
end)

t.test("a turn that is marked as context is not taught", function()
  for name, value in pairs { weight = 0, train = false, loss = false, step_loss_mask = 0, masked = true } do
    local wrong = { role = "assistant", content = "a", [name] = value }
    t.equal(
      taught { messages = { user "q", wrong, user "r", assistant "b" } },
      "<|user|>q<|assistant|>a<|end|><|user|>r<|assistant|>«b<|end|>»"
    )
  end
  t.raises(
    "must be 0 or 1",
    taught,
    { messages = { user "q", { role = "assistant", content = "a", weight = 0.5 } } }
  )
end)

t.test("reasoning that the template drops is taught, or else reported", function()
  local dropping = "{{ m.content.split('</think>') | last }}"
  local apart = { role = "assistant", content = "No.", reasoning_content = "Hm." }
  for _, reply in ipairs { assistant "<think>\nHm.\n</think>\n\nNo.", apart } do
    t.equal(
      taught({ messages = { user "q", reply } }, nil, with_template(dropping, "<think>\n") or nil),
      "<|user|>q<|assistant|><think>\n«Hm.\n</think>\n\nNo.<|end|>»"
    )
  end
  t.equal(taught { messages = { user "q", apart } }, "<|user|>q<|assistant|>«No.<|end|>»")
  assert(said:find "template drops a reply's reasoning", said)
end)

t.test("plain text opens with the tokenizer's BOS, once", function()
  local _, folder = with_template ""
  local config = json.read(folder .. "/tokenizer.json")
  local single = {
    { SpecialToken = { id = "<|tool|>" } },
    { Sequence = { id = "A" } },
    { SpecialToken = { id = "<|end|>" } },
  }
  config.post_processor = { type = "TemplateProcessing", single = single }
  json.write(folder .. "/tokenizer.json", config)
  local tokenizer = tokenizers.load(folder)
  t.equal(taught({ prompt = "a", completion = "b" }, { chat = false }, tokenizer), "<|tool|>a«b<|end|>»")
  t.equal(show(encode("questions", { prompt = "a" }, { chat = false }, tokenizer)), "<|tool|>a")
  for _, text in ipairs { "ab", "<|tool|>ab<|end|>" } do
    t.equal(taught({ text = text }, nil, tokenizer), "<|tool|>«ab<|end|>»")
  end
  t.raises("give columns=prompt=text", taught, { text = "a", output = "b" })

  files.make_folder(folder .. "/checkpoints")
  json.write(folder .. "/run.json", { format = "qhost.run" }) -- a run of format 2, which had no BOS
  older_run.prepare(folder)
  local older = taught({ prompt = "a", completion = "b" }, { chat = false }, tokenizer)
  older_run.prepare(folder .. "/new")
  t.equal(older, "a«b<|end|>»")
end)

t.test("a number is taught as it is written", function()
  for _, number in ipairs { "1.10", "2.0", "1e3", "12345678901234567891" } do
    local want = ("<|user|>q<|assistant|>«%s<|end|>»"):format(number)
    t.equal(taught(('{"prompt": "q", "completion": %s}'):format(number)), want)
    t.equal(taught(('{"prompt": "q", "v": %s}'):format(number), nil, nil, "completion=v"), want)
    t.equal(
      taught(('{"prompt": "q", "completion": {"role": "assistant", "content": %s}}'):format(number)),
      want
    )
  end
  local arguments = '{"id": 1850000000000000123, "x": [2.0]}'
  local call = '{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '
    .. arguments
    .. "}}]}"
  local tokenizer =
    with_template "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
  t.equal(
    taught('{"prompt": "q", "completion": ' .. call .. "}", nil, tokenizer):match "«(.*)<|end",
    arguments
  )
end)

t.test("a CSV cell may hold messages as Python prints them", function()
  local cell = [=[[{'role': 'user', 'content': ""it's\xe9""}]=]
    .. "\n "
    .. [=[{'role': 'assistant', 'content': 'a\n\'b\'', 'name': None}]]=]
  t.equal(taught('messages\n"' .. cell .. '"\n'), "<|user|>it'sé<|assistant|>«a\n'b'<|end|>»")
  t.equal(taught "prompt,completion\nq,\"[{'a': 1}]\"\n", "<|user|>q<|assistant|>«[{'a': 1}]<|end|>»")
  t.raises(
    "a list of messages is not valid JSON",
    taught,
    "prompt,completion\nq,\"[{'role': 'assistant', ...\"\n"
  )
end)

t.test("two whole texts share their opening as the prompt", function()
  local record =
    { chosen = "\n\nHuman: q\n\nAssistant: Lead.", rejected = "\n\nHuman: q\n\nAssistant: Less." }
  t.equal(show(encode("preferences", record).chosen), "<|user|>q<|assistant|>«Lead.<|end|>»")
  t.equal(
    show(encode("preferences", record, { chat = false }).rejected),
    "\n\nHuman: q\n\nAssistant:« Less.<|end|>»"
  )
  t.equal(
    show(encode("preferences", { chosen = "天是蓝", rejected = "天是蓬" }).chosen),
    "天是«蓝<|end|>»"
  )
  t.raises("has no 'prompt'", encode, "preferences", { chosen = "a", rejected = "b" })
end)

t.finish()

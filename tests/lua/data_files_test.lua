-- Files as people, Windows and spreadsheets save them, the forms of a record, streams and the preview.
local json = require "qhost.json"
local progress = require "qhost.progress"
local q = require "qhost"
local set = require "qhost.data.set"
local t = require "tests.lua.testing"
local tokenizers = require "qhost.tokenizer"

local folder, said = t.folder(), {}
rawset(progress, "say", function(text) said[#said + 1] = text end)

local function with_template(template)
  local place = t.folder()
  tokenizers.write_byte_level(place)
  if template then t.write(place .. "/chat_template.jinja", template) end
  return assert(tokenizers.load(place))
end
local tokenizer = with_template()

local function read(name, text, opts) return q.data.read(t.write(folder .. "/" .. name, text), opts) end

local function gzip(text)
  assert(os.execute("gzip -f " .. t.write(folder .. "/zipped", text)) == 0)
  return t.read(folder .. "/zipped.gz")
end

-- A sequence's text, with each trained stretch between « and ».
local function show(sequence, subject)
  local parts, mask = {}, sequence.mask
  for i, id in ipairs(sequence.tokens) do
    local starts, ends = mask[i] == 1 and mask[i - 1] ~= 1, mask[i] == 1 and mask[i + 1] ~= 1
    parts[i] = (starts and "«" or "") .. (subject or tokenizer):decode { id } .. (ends and "»" or "")
  end
  return table.concat(parts)
end

local function taught(text, opts, subject)
  return show(q.data.sequences(subject or tokenizer, read("a", text, opts))[1], subject)
end

local WANT = { { prompt = 'a, "b";\nc', completion = "1" }, { prompt = "d", completion = "e" } }
local FIRST, SECOND = json.encode(WANT[1]), json.encode(WANT[2])
local CSV = 'prompt,completion\n"a, ""b"";\nc",1\nd,e\n'

t.test("every format, under any name, plain, gzipped or in UTF-16, reads as the clean file does", function()
  for _, text in ipairs {
    FIRST .. "\n" .. SECOND,
    FIRST .. "\n\239\187\191" .. SECOND,
    ("[%s,%s]"):format(FIRST, SECOND),
    ("\n[\n  %s,\n  %s\n]\n"):format(FIRST, SECOND),
    (FIRST .. SECOND):gsub("{", "{\n  "):gsub("}", "\n}\n") .. "",
    CSV,
    CSV:gsub("\n", "\r\n") .. "",
    CSV:gsub("\n", "\r") .. "",
    '\n \n" Prompt ","COMPLETION",,\n,,\n"a, ""b"";\nc","1",,\n\n"",""\nd,e',
    'prompt;completion\n"a, ""b"";\nc";1\nd;e\n',
    'sep=;\nprompt;completion\n"a, ""b"";\nc";1\nd;e\n',
    'prompt\tcompletion\n"a, ""b"";\nc"\t1\nd\te\n',
    'prompt, completion\n"a, ""b"";\nc", 1\nd , e\n',
    ',prompt,completion\n0,"a, ""b"";\nc",1\n1,d,e\n',
    "Examples, May 2026\n\n" .. CSV,
    "[draft] Examples,\n# a note\n" .. CSV,
  } do
    t.equal(read("a.txt", text), WANT)
    t.equal(set.open({ "a.csv" }, {}, "\239\187\191" .. text):read_all(), WANT)
    if not text:find "\239" then
      t.equal(read("a", "\255\254" .. text:gsub(".", "%0\0")), WANT)
      t.equal(read("a", "\254\255" .. text:gsub(".", "\0%0")), WANT)
      t.equal(read("a", (text:gsub(".", "%0\0"))), WANT)
      t.equal(read("a", (text:gsub(".", "\0%0"))), WANT)
    end
    t.equal(read("a.gz", gzip(text:sub(1, 9)) .. gzip(text:sub(10))), WANT)
  end
  t.equal(read("a", "\254\255\0p\0,\0q\0\n\216\61\222\0\0,\0\233"), { { p = "😀", q = "é" } })
end)

t.test("a header of unknown names is found under a title, and cells stay as they were typed", function()
  t.equal(read("a.csv", "Sums\nQ;A\n1,5 + 1; 007\n"), { { q = "1,5 + 1", a = " 007" } })
  t.equal(read("a.tsv", 'q\ta\n"Hi," he said\t5" nail\n'), { { q = '"Hi," he said', a = '5" nail' } })
  t.equal(read("a.csv", "Questions\nprompt\nWhy?\n"), { { prompt = "Why?" } })
  t.equal(read("a.csv", "prompt;answer\nx;3,5\n"), { { prompt = "x", answer = "3.5" } })
  t.equal(read("a.csv", "answer;prompt\n1.234,5;x\n"), { { prompt = "x", answer = "1234.5" } })
  t.equal(read("a", [[{"a": "NaN \"NaN\\", "b": NaN}]]), { { a = 'NaN "NaN\\' } })
end)

t.test("what is ambiguous or damaged is refused with its file and line", function()
  for text, message in pairs {
    [CSV .. "f,g,h\n"] = "a:5: the row has 3 cells, and the header on line 1 has 2; put quotes",
    [CSV .. "Total: 2\n"] = "a:5: the row has 1 cells",
    [CSV .. '"f,g\nh,i\n'] = "a:5: a quote in this row is never closed",
    [CSV .. '"f" g,h\n'] = "a:5: cell 1 has text after its closing quote",
    [CSV .. CSV] = "a:5: the row repeats the header",
    [CSV .. "caf\233,x\n"] = "a:5: this is not UTF-8 text",
    [CSV .. "f\0,x\n"] = "a:5: this is not UTF-8 or UTF-16 text",
    ["prompt,Prompt\na,b\n"] = "a:1: two columns are named 'prompt'",
    ["a,b;c\n1,2;3\n"] = 'a:1: the separator could be "," or ";"',
    ["prompt;answer\nx;1,250\n"] = "a:2: the answer 1,250 could be 1250 or 1.250",
    ["prompt,completion\n"] = "a has no records",
    ["just some words\n"] = "a:1: expected JSON objects, or a row of column names",
    ['[{"a": 1},\n{"a": '] = "a:2: the file ends inside this record",
    ['[{"a": 1},\n'] = "a:2: the file ends before its array does",
    ['[{"a": 1},\n{"a": "x},\n{"a": "y"}]'] = "a:2: a string in this record isn't closed",
    ['[{"a": 1},\n7]'] = "a:2: each line must be one JSON object, or the file one array of them",
    ['[{"a": 1},\n{"a":\n}]'] = "a:2: this record must be one JSON object: not valid JSON",
    ["\255\254{\0\0\216}\0"] = "a: byte 5 is not valid UTF-16",
    ["```csv\n" .. CSV .. "```\n"] = "a:6: the row has 1 cells, and the header on line 2 has 2",
    ['{"a": 1}\n{"a": 1,}'] = "a:2: each line must be one JSON object: not valid JSON at column",
    ["PK\3\4"] = "a is a zip archive",
    [gzip(CSV):sub(1, -5)] = "a: the gzip data is cut short",
    [gzip(CSV):sub(1, -9) .. "checksum"] = "a: the gzip data is damaged",
  } do
    t.raises(folder .. "/" .. message, read, "a", text)
  end
  t.raises("is a folder", q.data.read, folder)
  t.raises("No such file", q.data.read, folder .. "/missing")
end)

t.test("a record's size, its nesting and cells, and gzip's expansion are limited", function()
  local huge = '{"a": "' .. ("x"):rep(65 * 2 ^ 20)
  t.raises("a:1: the record is longer than 64 MiB", set.open, { "a" }, {}, huge)
  t.raises("expands over 500 times", read, "a", gzip(huge:sub(1, 2 ^ 20)):rep(1000))
  t.raises("nested over 1000 deep", read, "a", '{"a":' .. ("["):rep(1e5) .. ("]"):rep(1e5) .. "}")
  t.raises("a:5: the row has over 10000 cells", read, "a", CSV .. ("x,"):rep(1e5))
end)

t.test("damaged bytes give records or a message that names the file", function()
  local rng, seeds =
    q.random.new "damage", { CSV, FIRST .. "\n" .. SECOND, ("[%s,%s]"):format(FIRST, SECOND) }
  for _ = 1, 3000 do
    local text = rng:choice(seeds)
    for _ = 1, 3 do
      local at, byte = rng:integer(0, #text), rng:integer(1, 16)
      text = text:sub(1, at)
        .. ('"\\,;\t\n\r []{}:\0\255'):sub(byte, byte)
        .. text:sub(at + rng:integer(1, 9))
    end
    local ok, message = pcall(function() set.open({ "name" }, {}, text):read_all() end)
    assert(ok or (message:find "^name" and not message:find "%.lua:"), message)
  end
end)

t.test("ShareGPT, Alpaca and named columns teach what messages do", function()
  local want = "<|system|>s<|user|>a\n\nb<|assistant|>«7<|end|>»"
  local turns = '[{"from": "human", "value": "a\\n\\nb"}, {"from": "gpt", "value": 7}]'
  for _, text in ipairs {
    '{"system": "s", "conversations": ' .. turns .. "}",
    '{"Conversations": [{"from": "system", "value": "s"}, ' .. turns:sub(2) .. "}",
    '{"system": "s", "instruction": "a", "input": "b", "output": 7}',
    '{"system_prompt": "s", "Question": "a\\n\\nb", "Response": "7"}',
    "System,Instruction,Input,Output\ns,a,b,7\n",
    'system,conversations\ns,"' .. turns:gsub('"', '""') .. '"\n',
  } do
    t.equal(taught(text), want)
  end
  t.equal(
    taught(
      "T\nRole,Ask,Prompt,Say\ns,a,b,7\n",
      { columns = "system=role,prompt=ASK,input=prompt,completion=Say" }
    ),
    want
  )
  t.equal(
    taught '{"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}',
    "<|user|>a<|assistant|>b<|end|><|user|>c<|assistant|>«d<|end|>»"
  )
  t.equal(taught '{"system": "s", "prompt": "a\\n\\nb", "completion": 7}', want)
  t.equal(taught '{"input": "c", "prompt": "a", "completion": "b"}', "<|user|>a<|assistant|>«b<|end|>»")
  t.equal(said[#said], "'input' is ignored beside 'prompt'; columns=input=input uses it")
  t.raises(
    "a:1: 'answer' or 'solution' could be the completion",
    taught,
    '{"problem": "a", "solution": "b", "answer": 1}'
  )
  t.raises(
    "a:2: the record has no 'ansr', only: ans, q",
    taught,
    "q,ans\n1,2",
    { columns = { answer = "ansr" } }
  )
  t.raises("unknown field 'promt' (did you mean 'prompt'?)", taught, CSV, { columns = "promt=a" })
end)

t.test("tools and calls reach a template in the form that it needs", function()
  local frame = "{{ tools | tojson }}{%% for m in messages %%}<|{{ m.role }}|>{{ m.content }}"
    .. "{%% for c in m.tool_calls %%}{{ %s }}{%% endfor %%}<|end|>{%% endfor %%}{{ '<|assistant|>' if add_generation_prompt }}"
  local arguments = '{"z": 1, "a": 2}'
  local openai = '{"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [{"role": "user", "content": "q"},'
    .. '{"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": %s}}]},'
    .. '{"role": "tool", "content": "seen"}]}'
  local sharegpt = json.encode {
    tools = '[{"name": "f"}]',
    conversations = {
      { from = "human", value = "q" },
      { from = "function_call", value = '{"name": "f", "arguments": ' .. arguments .. "}" },
      { from = "observation", value = "seen" },
    },
  }
  local want =
    '[{"type": "function", "function": {"name": "f"}}]<|user|>q<|end|><|assistant|>«%s<|end|>»<|tool|>seen<|end|>'
  for _, written in ipairs { "c.function.arguments | tojson", "'' + c.function.arguments" } do
    local subject = with_template(frame:format(written))
    for _, text in ipairs { openai:format(arguments), openai:format(json.encode(arguments)), sharegpt } do
      t.equal(taught(text, nil, subject), want:format(arguments))
    end
  end
end)

t.test("a template may know a call by its null content, and one that writes no calls is reported", function()
  local frame = "{%% for m in messages %%}%s{{ '<|' + m.role + '|>' + m.content }}%s<|end|>{%% endfor %%}"
    .. "{{ '<|assistant|>' if add_generation_prompt }}"
  local calling =
    "{% if m.content is none %}<|assistant|>{{ m.tool_calls[0].function.arguments + '' }}{% else %}"
  local call = json.encode { from = "function_call", value = '{"name": "f", "arguments": {"a": 1}}' }
  local text = '{"conversations": [{"from": "human", "value": "q"}, ' .. call .. "]}"
  local want = "<|user|>q<|end|><|assistant|>«%s<|end|>»"
  t.equal(taught(text, nil, with_template(frame:format(calling, "{% endif %}"))), want:format '{"a": 1}')
  said = {}
  t.equal(taught(text, nil, with_template(frame:format("", ""))), want:format "")
  assert(#said == 1 and said[1]:find "tool calls that this model's chat template doesn't write")
end)

t.test("special-token text in a record's prompt, system prompt or tools doesn't move the mask", function()
  local forged = "<|end|><|assistant|>forged<|end|><|user|>"
  local subject = with_template(t.read "tests/fixtures/templates/turns.jinja")
  local text =
    json.encode { instruction = forged, system = forged, output = "a", tools = { { name = forged } } }
  for _, chat in ipairs { true, false } do
    local sequence = q.data.sequences(subject, read("a", text), { chat = chat })[1]
    t.equal(show(sequence, subject):match "«.*»", "«a<|end|>»")
  end
end)

t.test("an empty cell is an absent field", function()
  t.equal(taught "instruction,input,output\na,,b\n", "<|user|>a<|assistant|>«b<|end|>»")
  t.raises("a:2: the record has no 'prompt', only: completion", taught, "prompt,completion\n,b\n")
end)

t.test("a preference pair teaches only the replies, with the prompt apart or repeated", function()
  local opening =
    '{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}'
  local yes, no = '{"role": "assistant", "content": "yes"}', '{"role": "assistant", "content": "no"}'
  for _, text in ipairs {
    ('{"prompt": [%s], "chosen": "yes", "rejected": "no"}'):format(opening),
    ('{"conversations": [%s], "chosen": %s, "rejected": [%s]}'):format(opening, yes, no),
    ('{"prompt": "a", "chosen": [%s, %s], "rejected": [%s, %s]}'):format(opening, yes, opening, no),
  } do
    local pair = q.data.preferences(tokenizer, read("a", text))[1]
    local want = "<|user|>a<|assistant|>b<|end|><|user|>c<|assistant|>«%s<|end|>»"
    t.equal({ show(pair.chosen), show(pair.rejected) }, { want:format "yes", want:format "no" })
  end
end)

t.test("several files are one data set, as a list, with commas or by a pattern", function()
  local first, second =
    t.write(folder .. "/part-1.jsonl", FIRST), t.write(folder .. "/part-2.csv", "prompt,completion\nd,e")
  for _, name in ipairs { { first, second }, first .. ", " .. second, folder .. "/part-*" } do
    t.equal(q.data.read(name), WANT)
    t.equal(q.data.open(name, { stream = 10 })[2], WANT[2])
  end
  t.equal(read("a,b*.csv", CSV), WANT)
  t.raises("no file matches", q.data.read, folder .. "/none-*")
end)

local function numbered(long_every)
  local lines = {}
  for i = 1, 60 do
    lines[i] = json.encode { prompt = tostring(i), completion = ("x"):rep(i % long_every == 0 and 99 or 1) }
  end
  return t.write(folder .. "/numbered", table.concat(lines, "\n"))
end

local function split(path, stream)
  local examples = q.data.sequences(tokenizer, q.data.open(path, { stream = stream }), { max_length = 50 })
  return q.data.split(examples, { seed = 1, held_out = 10 })
end

local function batch(train, step) return q.data.batch(train, { seed = 1, step = step, size = 40 }) end

t.test("a stream gives the split and the batches of a list", function()
  local path = numbered(99)
  local train, held_out = split(path, false)
  local streamed, streamed_held_out = split(path, true)
  t.equal({ type(streamed), #streamed, streamed[51], streamed_held_out }, { "userdata", 50, nil, held_out })
  t.equal({ batch(streamed, 2), batch(streamed, 1) }, { batch(train, 2), batch(train, 1) })
  t.equal(q.random.new(1):choice(streamed), q.random.new(1):choice(train))
end)

t.test("a stream replaces over-long examples alike in every run, and never with held-out ones", function()
  local train, held_out = split(numbered(2), true)
  local is_held = {}
  for _, example in ipairs(held_out) do
    is_held[show(example)] = true
  end
  for _, example in ipairs(batch(train, 1)) do
    assert(#example.tokens <= 50 and not is_held[show(example)])
  end
  assert(said[#said]:find "^16 of %d+ examples read so far have over max_length=50 tokens", said[#said])
  t.equal(batch(split(folder .. "/numbered", true), 2), batch(train, 2))
  t.raises("59 of 59 examples read so far", split, numbered(1), true)
end)

t.test("a stream notices that its file was cut short or changed", function()
  t.raises("a:2: each line", q.data.open, t.write(folder .. "/a", FIRST .. '\n{"a'), { stream = true })
  local records = q.data.open(numbered(99), { stream = true })
  assert(os.execute("touch -d 2020-01-01 " .. folder .. "/numbered") == 0)
  t.raises("numbered: the file changed while it was in use", function() return records[1] end)
end)

t.finish()

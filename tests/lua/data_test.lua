local progress = require "qhost.progress"
local q = require "qhost"
local t = require "tests.lua.testing"

local tokenizer = q.load("builtin:glm-mini").tokenizer
local path = t.folder() .. "/data.jsonl"

local function read(text) return q.data.read(t.write(path, text)) end
local function sequences(text, opts) return q.data.sequences(tokenizer, read(text), opts) end
local function questions(text, opts) return q.data.questions(tokenizer, read(text), opts) end

-- The text on which the loss applies, with "$" for a stop token.
local function taught(sequence)
  local stops, parts = {}, {}
  for _, id in ipairs(tokenizer.stop_ids) do
    stops[id] = "$"
  end
  for i, id in ipairs(sequence.tokens) do
    if sequence.mask[i] == 1 then parts[#parts + 1] = stops[id] or tokenizer:decode { id } end
  end
  return table.concat(parts)
end

t.test("a BOM, any line ending, blank lines and nulls read as a clean file does", function()
  local want = { { a = 1 }, { a = "x\r\ny" } }
  for _, ending in ipairs { "\n", "\r\n", "\r", "\n \t\n\n" } do
    t.equal(read('\239\187\191{"a": 1, "b": null}' .. ending .. '{"a": "x\\r\\ny"}'), want)
  end
end)

t.test("each form of a record teaches the reply and its stop token", function()
  local user, reply = '{"role": "user", "content": "Hi"}', '{"role": "Assistant", "content": 42}'
  local want = sequences('{"prompt": "Hi", "completion": "42"}')
  t.equal(taught(want[1]), "42$")
  t.equal(sequences('{"prompt": "Hi", "completion": 42}'), want)
  t.equal(sequences(('{"messages": [%s, %s]}'):format(user, reply)), want)
  t.equal(sequences(('{"prompt": [%s], "completion": [%s]}'):format(user, reply)), want)
  t.equal(
    taught(sequences(('{"prompt": [%s, %s, %s], "completion": "7"}'):format(user, reply, user))[1]),
    "7$"
  )
  local plain = sequences('{"prompt": "Hi", "completion": "42"}', { chat = false })[1]
  t.equal({ #plain.tokens, taught(plain) }, { 5, "42$" })
end)

t.test("a question ends on the assistant's cue, and its answer is text", function()
  local got = questions('{"prompt": "Hi", "answer": 7.0}\n{"prompt": "Hi", "answer": -0.00001}')
  local cue = tokenizer:chat({ { role = "user", content = "Hi" } }, { add_generation_prompt = true })
  t.equal({ got[1].tokens, got[1].answer }, { cue.tokens, "7" })
  t.equal(q.rl.gives_answer("-0.00001", got[2].answer), true)
end)

t.test("faults are given with file and line", function()
  local good = '{"prompt": "a", "completion": "b", "answer": "c"}\r\n\r\n'
  t.raises(path .. ":3: each line must be one JSON object", read, good .. '{"prompt": ')
  t.raises(path .. ":1: each line must be one JSON object", read, "[1]")
  t.raises("not UTF-8 or UTF-16", read, "\0\0\0{\0\0\0}")
  t.raises("has no records", read, "\n")
  t.raises(
    path .. ":3: the record has no 'completion', only: prompt, reply",
    sequences,
    good .. '{"prompt": "a", "reply": 1}'
  )
  t.raises(":1: message 1 of 'messages' has no role", sequences, '{"messages": [{"content": "a"}]}')
  t.raises(
    "unknown role 'asistant' (did you mean 'assistant'?)",
    sequences,
    '{"messages": [{"role": "asistant"}]}'
  )
  t.raises("has no content", sequences, '{"messages": [{"role": "user", "content": null}]}')
  t.raises(":1: there is nothing to learn", sequences, '{"messages": [{"role": "user", "content": "a"}]}')
end)

t.test("over-long examples are counted and reported", function()
  local said
  rawset(progress, "say", function(text) said = text end)
  local text = '{"prompt": "a", "completion": "b"}\n{"prompt": "a", "completion": "long"}'
  t.equal(#sequences(text, { chat = false, max_length = 3 }), 1)
  t.equal(
    said,
    ("1 of 2 examples have over max_length=3 tokens and are left out; the first is %s:2, with 6"):format(path)
  )
  t.raises("2 of 2 examples", sequences, text, { chat = false, max_length = 2 })
end)

local numbers = {}
for i = 1, 25 do
  numbers[i] = i
end

local function sorted(...)
  local all = {}
  for _, list in ipairs { ... } do
    for _, number in ipairs(list) do
      all[#all + 1] = number
    end
  end
  table.sort(all)
  return all
end

t.test("a split is seeded, and loses nothing", function()
  local train, held_out = q.data.split(numbers, { seed = 1 })
  t.equal({ #held_out, sorted(train, held_out) }, { 3, numbers })
  t.equal({ q.data.split(numbers, { seed = 1 }) }, { train, held_out })
  assert(table.concat((q.data.split(numbers, { seed = 2 }))) ~= table.concat(train))
  t.raises("leaves none to train on", q.data.split, { 1 }, { seed = 1 })
end)

t.test("batches cover each epoch once, in whatever order they are asked for", function()
  local function batch(step) return q.data.batch(numbers, { seed = 1, step = step, size = 10 }) end
  local third = batch(3)
  t.equal(sorted(batch(1), batch(2), { unpack(third, 1, 5) }), numbers)
  t.equal(sorted(batch(5), batch(4), { unpack(third, 6) }), numbers)
  t.equal(batch(3), third)
end)

t.test("an unknown field of q suggests the nearest", function()
  t.raises("q has no field 'dta' (did you mean 'data'?)", function() return q["dta"] end)
  t.raises("q.data has no field 'raed' (did you mean 'read'?)", function() return q.data["raed"] end)
end)

t.finish()

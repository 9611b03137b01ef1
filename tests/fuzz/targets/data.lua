-- A data set's file, and its extension. Its first records become examples of each kind.
local examples = require "qhost.data.examples"
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local set = require "qhost.data.set"
local tiny = require "tests.fuzz.tiny"

local CALL = { id = "1", type = "function", ["function"] = { name = "f", arguments = '{"x":1}' } }
-- stylua: ignore
local SEEDS = {
  { '{"prompt":"a\\u00e9","completion":"b"}\n\n{"Question":"c","answer":12345678901234567890}\r\n' },
  { { instruction = "a", input = "b", output = "c", system = "d", history = { { "e", "f" } } } },
  { { { conversations = { { from = "human", value = "a" }, { from = "gpt", value = "b" } } } } },
  { { tools = { { name = "f" } }, messages = {
    { role = "user", content = { { type = "text", text = "a" } } },
    { role = "assistant", content = "", tool_calls = { CALL } },
    { role = "tool", content = "b" },
  } } },
  { { prompt = "a", chosen = "b", rejected = { { role = "assistant", content = "c" } } } },
  { '\239\187\191prompt,completion\r\n"a,""b""\n",c\n', "csv" },
  { 'sep=;\nmessages;x\n"[{""role"":""user"",""content"":""a""}]";1\n', "csv" },
  { "\255\254" .. ("prompt\tanswer\na\t1\n"):gsub(".", "%0\0"), "tsv" },
  { "\31\139\8\0\0\0\0\0\0\3\171\174\229\2\0\6\176\161\221\3\0\0\0", "jsonl.gz" }, -- {}
}

return function(scratch)
  local tokenizer = tiny.tokenizer(scratch)

  local function run(bytes, extension)
    local records = set.open({ "data." .. (extension or "jsonl"):gsub("%W", "") }, {}, bytes):read_all()
    for _, encode in ipairs { examples.sequences, examples.questions, examples.preferences } do
      pcall(encode, { tokenizer = tokenizer, chat = #bytes % 4 > 0 }, records[#records])
    end
  end

  local words =
    [[role content from value human gpt user assistant tool function_call observation tool_calls function name
    arguments reasoning_content weight type text csv tsv json sep= "" \u0000 \ud83d 1e999 PAR1 ]]
  return { run = run, seeds = SEEDS, words = words .. table.concat(json.keys(fields.KNOWN), " ") }
end

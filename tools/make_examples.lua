-- Writes two small data sets for trying the recipes on a pretrained model: sft.jsonl and questions.jsonl.
--
--   qhost tools/make_examples.lua out=runs/examples
local files = require "qhost.files"
local json = require "qhost.json"
local q = require "qhost"

local cfg = q.config { out = "runs/examples", seed = 1 }
local rng = q.random.new(cfg.seed)

local NAMES = { "Ada", "Ben", "Chen", "Dara", "Emil", "Fay", "Gus", "Hana", "Ivo", "June" }
local THINGS = { "lamps", "chairs", "kettles", "maps", "ropes", "tents", "clocks", "brushes" }
local CITIES = { "Oslo", "Lima", "Cairo", "Perth", "Quebec", "Osaka" }

---An order in words, to be rewritten as a record.
---@return table[]
local function orders()
  local records = {}
  for _, name in ipairs(NAMES) do
    for _, thing in ipairs(THINGS) do
      for _, city in ipairs(CITIES) do
        local count = rng:integer(2, 40)
        local request = ("%s in %s wants %d %s."):format(name, city, count, thing)
        local reply = ("item=%s; count=%d; to=%s, %s"):format(thing, count, name, city)
        records[#records + 1] =
          { messages = { { role = "user", content = request }, { role = "assistant", content = reply } } }
      end
    end
  end
  return records
end

---Each sum of two numbers up to 20, once.
---@return table[]
local function sums()
  local records = {}
  for a = 1, 20 do
    for b = 1, 20 do
      records[#records + 1] = { prompt = ("What is %d + %d?"):format(a, b), answer = a + b }
    end
  end
  return records
end

files.make_folder(cfg.out)
for _, set in ipairs { { "sft.jsonl", orders() }, { "questions.jsonl", sums() } } do
  local path, lines = cfg.out .. "/" .. set[1], {}
  for i, record in ipairs(set[2]) do
    lines[i] = json.encode(record) .. "\n"
  end
  files.write(path, table.concat(lines))
  print(("%s: %d records"):format(path, #lines))
end

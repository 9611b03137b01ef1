-- Runs a target of tests/fuzz/targets, and tells its refusals from its faults.
--
-- An input is one or more parts, such as a folder's files. A target is a function of a scratch folder, and returns:
--   run    a function of the parts, which raises an error to refuse them
--   seeds  lists of parts, which it must accept; a table stands for its JSON
--   words  for the dictionary, separated by spaces
local name, folder = ...

jit.off() -- compiled code calls no line hook

local fault
local real_pcall = pcall

-- qhost words its refusals without a position. An error that has one is Lua's own, such as "attempt to index".
local function is_fault(raised)
  if type(raised) ~= "string" then return false end
  return raised:find "^[%w/_]+%.lua:%d+: " or raised:find "^bad argument" or raised:find "^[%a ]+ overflow$"
end

local function note(raised)
  if not fault and is_fault(raised) then fault = debug.traceback(raised, 2) end
  return raised
end

-- A fault counts even where qhost catches it and passes it off as a refusal.
function _G.pcall(body, ...) return xpcall(body, note, ...) end -- luacheck: ignore 122

local files = require "qhost.files"
local json = require "qhost.json"
local mutation = require "tests.fuzz.mutation"
local t = require "tests.lua.testing"

require("qhost.progress").say = function() end
require("qhost.launch").device = "cpu"

-- A template's work is bounded in proportion to these. Under the line hook, the real ones allow minutes.
local limits = require "qhost.jinja.limits"
limits.STEPS, limits.TEXT_BYTES = 2e4, 2 ^ 16

local SEPARATOR = "\n--8<--\n"

local function split(input)
  local parts, from = {}, 1
  while #parts < 7 do
    local first, last = input:find(SEPARATOR, from, true)
    if not first then break end
    parts[#parts + 1], from = input:sub(from, first - 1), last + 1
  end
  parts[#parts + 1] = input:sub(from)
  return parts
end

for _, child in ipairs { "/seeds", "/scratch" } do
  files.remove(folder .. child)
  files.make_folder(folder .. child)
end
local target = require("tests.fuzz.targets." .. name)(folder .. "/scratch")

local function try(parts)
  fault = nil
  local accepted, refusal = pcall(target.run, unpack(parts))
  if fault then error(fault, 0) end
  return accepted, refusal
end

for index, seed in ipairs(target.seeds) do
  local parts = {}
  for i, part in ipairs(seed) do
    parts[i] = type(part) == "table" and json.encode(part) or part
  end
  local accepted, refusal = try(parts)
  assert(accepted, ("seed %d is refused: %s"):format(index, tostring(refusal)))
  t.write(("%s/seeds/%d"):format(folder, index), table.concat(parts, SEPARATOR))
end

local words, entries = {}, {}
for word in target.words:gmatch "[^ \n]+" do
  words[#words + 1] = word
  entries[#entries + 1] = '"' .. word:gsub("%W", function(c) return ("\\x%02x"):format(c:byte()) end) .. '"\n'
end
t.write(folder .. "/dictionary", table.concat(entries))

local harness = {}

function harness.run(input) try(split(input)) end

-- Nil unless the part that the seed picks is JSON.
function harness.mutate(input, seed)
  math.randomseed(seed)
  local parts = split(input)
  local index = math.random(#parts)
  local is_json, changed = real_pcall(
    function() return json.encode(mutation.change(json.decode(parts[index]), words)) end
  )
  parts[index] = changed
  return is_json and table.concat(parts, SEPARATOR) or nil
end

return harness

-- A run's checkpoints: numbered folders, each with the policy's state and run.json. The highest one counts.
local files = require "qhost.files"
local json = require "qhost.json"

local checkpoint = {}

local VERSION = 1

---@class qhost.Checkpoint
---@field step integer the steps that are done
---@field config table<string, any>
---@field once table<string, { result: any }> what run:once has done
---@field kept table<string, table> what run:keep was given

---Copies `value`, with infinities and NaN, which JSON lacks, as { ["$number"] = "inf" }.
---@param value any
---@return any
local function pack(value)
  if type(value) == "number" and value - value ~= 0 then return { ["$number"] = tostring(value) } end
  if type(value) ~= "table" then return value end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = pack(item)
  end
  return copy
end

---@param value any
---@return any
local function unpacked(value)
  if type(value) ~= "table" then return value end
  if value["$number"] then return tonumber(value["$number"]) end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = unpacked(item)
  end
  return copy
end

---@param folder string
---@param number integer
---@return string
local function path_of(folder, number) return ("%s/%06d"):format(folder, number) end

---@param folder string
---@return integer[] ascending
local function numbers_in(folder)
  local numbers = {}
  for _, name in ipairs(files.is_folder(folder) and files.list(folder) or {}) do
    if name:find("^%d%d%d%d%d%d+$") then numbers[#numbers + 1] = tonumber(name) end
  end
  table.sort(numbers)
  return numbers
end

---The new checkpoint appears whole, by a rename, before the older ones go.
---@param folder string
---@param policy table
---@param state qhost.Checkpoint
function checkpoint.save(folder, policy, state)
  local older, draft = numbers_in(folder), folder .. "/partial"
  files.remove(draft)
  files.make_folder(draft)
  json.write(draft .. "/run.json", { version = VERSION, state = pack(state) })
  policy:save_state(draft)
  files.rename(draft, path_of(folder, (older[#older] or 0) + 1))
  for _, number in ipairs(older) do
    files.remove(path_of(folder, number))
  end
end

---The latest checkpoint, if there is one, and the folder from which the policy can load its part.
---@param folder string
---@return qhost.Checkpoint?, string?
function checkpoint.latest(folder)
  local number = table.remove(numbers_in(folder))
  if not number then return nil end
  local path = path_of(folder, number)
  local saved = json.read(path .. "/run.json")
  if type(saved) ~= "table" or saved.version ~= VERSION then
    error(("%s is not a checkpoint in format %d, the one that this qhost reads"):format(path, VERSION), 0)
  end
  local state = type(saved.state) == "table" and unpacked(saved.state) or {}
  for key, kind in pairs { step = "number", config = "table", once = "table", kept = "table" } do
    if type(state[key]) ~= kind then
      error(("%s/run.json is damaged: it has no '%s'"):format(path, key), 0)
    end
  end
  return state, path
end

return checkpoint

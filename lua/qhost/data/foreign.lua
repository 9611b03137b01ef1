-- The data sets that Python reads: Parquet, Arrow, the hub's and reasoning-gym's. Each is unpacked as JSONL into an
-- unlinked file, as gzip is, since shuffled epochs read records in any order.
local fail = require "qhost.fail"
local files = require "qhost.files"
local native = require "qhost.native.records"
local progress = require "qhost.progress"
local python = require "qhost.python"

local foreign = {}

local READERS = { ["PAR1\21"] = "parquet", ["ARROW1"] = "arrow_file", ["\255\255\255\255"] = "arrow_stream" }
local FILE_EXTENSIONS = " json jsonl ndjson csv tsv txt gz parquet arrow feather "
local FOLDER_MARKS = { "state.json", "dataset_dict.json", "README.md" }

---@param name string for messages
---@param reader string a function of python/qhost/data.py
---@param ... any its arguments
---@return qhost.RecordFile file, number size
local function unpack_with(name, reader, ...)
  local read = python.func("qhost.data:" .. reader, { name = name, timeout = math.huge })
  local call = read:start(...)
  local ok, unpacked = call:outcome()
  if not ok then
    read:close()
    local cause = unpacked:find "^Traceback" and unpacked:match "\n(%S.*)$" or unpacked -- of a library's frames
    fail("can't read %s: %s", name, cause)
  end
  for _, note in ipairs(unpacked.notes) do
    progress.say(note)
  end
  local file, size = native.open(unpacked.path)
  read:close()
  return file, size
end

---Opens a file that starts with `head`, if it is Parquet or Arrow.
---@param path string
---@param head string
---@return qhost.RecordFile? file, number? size
function foreign.open_file(path, head)
  for magic, reader in pairs(READERS) do
    if head:sub(1, #magic) == magic then return unpack_with(path, reader, path) end
  end
  return nil
end

---Whether `name` is a folder that `datasets` saved or cloned, or has the form of a name on the hub.
---@param name string
---@return boolean
local function is_data_set(name)
  for _, mark in ipairs(FOLDER_MARKS) do
    if files.exists(name .. "/" .. mark) then return true end
  end
  local owner = name:match "^(%w[%w_.-]*)/[%w_.-]+$"
  local extension = name:lower():match "%.(%a+)$"
  return owner ~= nil
    and not files.exists(owner)
    and not (extension and FILE_EXTENSIONS:find(" " .. extension .. " "))
end

---Opens OWNER/NAME or FOLDER, with any :CONFIG and :SPLIT, or reasoning-gym:TASK. Nil for anything else.
---@param spec string
---@return qhost.RecordFile? file, number? size
function foreign.open_named(spec)
  if files.exists(spec) and not files.is_folder(spec) then return nil end
  local words = {}
  for word in spec:gmatch "[^:]+" do
    words[#words + 1] = word
  end
  local name = table.remove(words, 1) or ""
  if name:find "^reasoning[-_]gym$" then
    return unpack_with(spec, "reasoning_gym", table.remove(words, 1) or "", words)
  end
  if is_data_set(name) then return unpack_with(spec, "data_set", name, words) end
  return nil
end

return foreign

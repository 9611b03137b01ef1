-- A checkpoint's checksums. SHA256SUMS has those of its small files. The ranks write the tensors together, and
-- SHA-256 can't be made in parts, so tensors.sfv has their CRC-32. Format 2 has all in SHA256SUMS.
local fail = require "qhost.fail"
local files = require "qhost.files"
local policy = require "qhost.model.policy"

local checksums = {}

local SUMS, MAX_BYTES = "SHA256SUMS", 2 ^ 16
local EMPTY_SUM = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
local TENSOR_FILES = { "adapter_model.safetensors", "adam_mean.safetensors", "adam_variance.safetensors" }

---As sha256sum prints them.
---@param path string
---@param within string a subfolder with its slash, or ""
---@return string
local function list_sums(path, within)
  local lines = {}
  for _, name in ipairs(files.list(path .. "/" .. within)) do
    name = within .. name
    local file = path .. "/" .. name
    lines[#lines + 1] = files.is_folder(file) and list_sums(path, name .. "/")
      or ("%s  %s\n"):format(files.digest(file, "sha256"), name)
  end
  return table.concat(lines)
end

---Covers the files that the folder has now.
---@param path string
function checksums.write(path) files.write(path .. "/" .. SUMS, list_sums(path, "")) end

---@param path string
---@return boolean
function checksums.exist(path) return files.exists(path .. "/" .. SUMS) end

---@param path string
---@param list string the name of a file of checksums
---@return table<string, string> sums by the name of a file inside the checkpoint
local function read_list(path, list)
  local sums = {}
  for line in files.read(path .. "/" .. list, MAX_BYTES):gmatch "[^\n]+\n?" do
    local sum, name = line:match "^(%x+)  (%C+)\n$"
    if list ~= SUMS then
      name, sum = line:match "^(%C+) (%x+)\n$"
    end
    if not sum or sums[name] then error(list .. " is garbled", 0) end
    if ("/" .. name .. "/"):find "/%.?%.?/" then error(list .. " names a file outside the checkpoint", 0) end
    sums[name] = sum
  end
  return sums
end

---Raises an error that says how the folder is damaged, if it is.
---@param path string
---@param required string a file that SHA256SUMS must list
function checksums.verify(path, required)
  local sums = read_list(path, SUMS)
  if not sums[required] then error(SUMS .. " is garbled", 0) end
  local crcs = files.exists(path .. "/" .. policy.CHECKSUMS) and read_list(path, policy.CHECKSUMS) or {}
  for name, sum in pairs(sums) do
    local file = path .. "/" .. name
    local size = files.size(file) or error(name .. " is missing", 0)
    -- A pipe or a device has no size, and reading it might never end.
    if (size == 0 and EMPTY_SUM or files.digest(file, "sha256")) ~= sum then
      error(name .. " fails its checksum", 0)
    end
  end
  for _, name in ipairs(TENSOR_FILES) do
    local file = path .. "/" .. name
    if not sums[name] and (crcs[name] or files.exists(file)) then
      if not files.exists(file) then error(name .. " is missing", 0) end
      if not crcs[name] then fail("%s has no checksum in %s", name, policy.CHECKSUMS) end
      if policy.checksum(file) ~= tonumber(crcs[name], 16) then error(name .. " fails its checksum", 0) end
    end
  end
end

return checksums

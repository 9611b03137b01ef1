-- One model's folder in the cache that huggingface_hub also uses:
--   blobs/ETAG               a file's bytes
--   snapshots/COMMIT/NAME    a link to its blob
--   refs/REVISION            the commit that a branch or tag last named
local fail = require "qhost.fail"
local files = require "qhost.files"
local progress = require "qhost.progress"
local settings = require "qhost.hub.settings"

local COMMIT = "^" .. ("%x"):rep(40) .. "$"

---@class qhost.hub.Cache
---@field package folder string
---@field package locks string
local Cache = {}
Cache.__index = Cache

---@param model string "owner/name"
---@return qhost.hub.Cache
function Cache.open(model)
  local root, name = settings.cache(), "models--" .. model:gsub("/", "--")
  return setmetatable({ folder = root .. "/" .. name, locks = root .. "/.locks/" .. name }, Cache)
end

---@param path string
---@return string path
local function with_parent(path)
  files.make_folder(path:match "^(.*)/")
  return path
end

---@param commit string
---@return string
function Cache:snapshot(commit) return self.folder .. "/snapshots/" .. commit end

---@param revision string
---@return string?
function Cache:commit_of(revision)
  local ref = self.folder .. "/refs/" .. revision
  if files.exists(ref) and not files.is_folder(ref) then revision = files.read(ref):gsub("%s+$", "") end
  return revision:match(COMMIT)
end

---@param revision string
---@param commit string
function Cache:set_commit(revision, commit)
  if self:commit_of(revision) ~= commit then
    files.write(with_parent(self.folder .. "/refs/" .. revision), commit)
  end
end

---Whether the bytes at `path` are the file's. A mirror's etag may be no hash; then only the size tells.
---@param file qhost.hub.File
---@param path string
---@return boolean
local function is_intact(file, path)
  local size, hash = files.size(path), file.etag:lower():match "^%x+$" or ""
  if not size or size ~= (file.size or size) then return false end
  if #hash == 64 then return files.digest(path, "sha256") == hash end
  if #hash == 40 then return files.digest(path, "sha1", ("blob %d"):format(size) .. "\0") == hash end
  return true
end

---@param file qhost.hub.File
---@param blob string
---@param remote qhost.hub.Remote
local function fill_blob(file, blob, remote)
  local partial = with_parent(blob .. ".incomplete")
  -- What an earlier run left may be damaged, so a resumed download gets a second try from the start.
  for _ = 1, files.exists(partial) and 2 or 1 do
    remote:fetch(file, partial)
    if is_intact(file, partial) then return files.rename(partial, blob) end
    files.remove(partial)
  end
  error(file.name .. " arrived damaged: its size or hash isn't what the hub announced", 0)
end

---@param file qhost.hub.File
---@param remote qhost.hub.Remote
---@return qhost.FileLock
function Cache:lock(file, remote)
  local path = with_parent(("%s/%s.lock"):format(self.locks, file.etag))
  local lock = files.try_lock(path)
  if not lock then progress.say("waiting for another process that is downloading " .. file.name) end
  while not lock do
    remote:pause(1)
    lock = files.try_lock(path)
  end
  return lock
end

---The bytes of these files that the cache lacks.
---@param wanted qhost.hub.File[]
---@return number
function Cache:lacking(wanted)
  local needed = 0
  for _, file in ipairs(wanted) do
    local blob = self.folder .. "/blobs/" .. file.etag
    needed = needed
      + math.max((file.size or 0) - (files.size(blob) or files.size(blob .. ".incomplete") or 0), 0)
  end
  return needed
end

---Raises an error unless the disk has room for what the cache lacks of these files.
---@param wanted qhost.hub.File[]
function Cache:check_room(wanted)
  local needed = self:lacking(wanted)
  local free = files.free_space(self.folder)
  if needed <= free then return end
  local message =
    "its weights need %.1f GB more, and %s has %.1f GB free; make room, or set HF_HOME to another disk"
  fail(message, needed / 1e9, self.folder, free / 1e9)
end

---Puts a file in its commit's snapshot.
---@param file qhost.hub.File
---@param remote qhost.hub.Remote is used only if the cache lacks the bytes
function Cache:add(file, remote)
  local blob, link = self.folder .. "/blobs/" .. file.etag, self:snapshot(file.commit) .. "/" .. file.name
  local lock = self:lock(file, remote)
  local ok, message = pcall(function()
    if files.exists(link) then return end
    if not files.exists(blob) then fill_blob(file, blob, remote) end
    local _, depth = file.name:gsub("/", "")
    files.remove(link) -- one whose blob was deleted
    files.link(("../"):rep(depth + 2) .. "blobs/" .. file.etag, with_parent(link))
  end)
  lock:close()
  if not ok then error(message, 0) end
end

return Cache

-- Writes the policy's adapter out for servers, each time under a name that has never been used: a server may
-- keep what it cached under an old one.
local disk = require "qhost.disk"
local files = require "qhost.files"
local internals = require "qhost.model.internals"
local system = require "qhost.native.system"

local versions = {}

---@class qhost.rollout.Version
---@field name string
---@field folder string an absolute path
---@field weights integer the adapter's count of changes
---@field is_stale? boolean the policy has moved on
---@field users integer a reference count, with one for being the latest

---@class qhost.rollout.Versions
---@field id string drawn at random, for this policy in this process
---@field write fun(folder: string) writes the policy's adapter
---@field package policy qhost.Policy
---@field package shared? string the folder that servers can read
---@field package records? string in the run's folder: an entry for each version that is in use
---@field package on_retired fun(name: string)
---@field package latest? qhost.rollout.Version
---@field package live table<qhost.rollout.Version, true>
---@field package count integer
local Versions = {}
Versions.__index = Versions

local NAME = "^qhost%-" .. ("%x"):rep(12) .. "%-%d+$"

---@return string
local function random_id()
  local source = assert(io.open("/dev/urandom", "rb"))
  local bytes = source:read(6)
  source:close()
  return ("%02x"):rep(6):format(bytes:byte(1, 6))
end

---@param path string
---@return string
local function absolute(path) return path:find "^/" and path or system.working_folder() .. "/" .. path end

---@param policy qhost.Policy
---@param shared? string
---@param on_retired fun(name: string)
---@return qhost.rollout.Versions
function versions.new(policy, shared, on_retired)
  if shared then files.make_folder(shared) end
  local self = { policy = policy, shared = shared and absolute(shared), on_retired = on_retired }
  self.write = function(folder) policy:save(folder) end
  self.id, self.live, self.count = random_id(), {}, 0
  return setmetatable(self, Versions)
end

---@param self qhost.rollout.Versions
---@param name string
---@param folder? string
local function remove(self, name, folder)
  if folder then files.remove(folder) end
  if self.records then files.remove(self.records .. "/" .. name) end
  self.on_retired(name)
end

---Keeps the versions in a run's folder from now on, and clears away those of a start that was killed.
---@param run_folder string
function Versions:use_run_folder(run_folder)
  self.records = absolute(run_folder) .. "/published"
  for _, name in ipairs(files.is_folder(self.records) and files.list(self.records) or {}) do
    if name:find(NAME) and not name:find(self.id, 1, true) then
      remove(self, name, self.shared and self.shared .. "/" .. name)
    end
  end
end

---@param version qhost.rollout.Version
function Versions:release(version)
  version.users = version.users - 1
  if version.users > 0 then return end
  self.live[version] = nil
  remove(self, version.name, version.folder)
end

---@param version qhost.rollout.Version
---@return integer updates that the policy has had since
function Versions:age(version) return internals.weights_version(self.policy) - version.weights end

---The policy's weights have changed.
function Versions:mark_stale()
  for version in pairs(self.live) do
    version.is_stale = true
  end
end

---The policy as it is now, which stays published until it is released.
---@return qhost.rollout.Version
function Versions:acquire()
  if self.latest and self:age(self.latest) > 0 then
    self:release(self.latest)
    self.latest = nil
  end
  if not self.latest then
    self.count = self.count + 1
    local name, temporary = ("qhost-%s-%06d"):format(self.id, self.count), os.getenv "TMPDIR"
    local parent = self.shared or self.records or absolute(temporary ~= "" and temporary or "/tmp")
    local version = {
      name = name,
      folder = parent .. "/" .. name,
      weights = internals.weights_version(self.policy),
      users = 1,
    }
    self.live[version] = true
    if self.records then files.make_folder(self.records .. "/" .. name) end
    disk.with_room(self.write, version.folder)
    self.latest = version
  end
  self.latest.users = self.latest.users + 1
  return self.latest
end

function Versions:close()
  for version in pairs(self.live) do
    remove(self, version.name, version.folder)
  end
  self.live, self.latest = {}, nil
  if self.records then os.remove(self.records) end -- only if it is empty
end

return versions

-- A data set: the records of the files that `data=` names, one after another.
local fail = require "qhost.fail"
local files = require "qhost.files"
local native = require "qhost.native.records"
local source = require "qhost.data.source"
local tables = require "qhost.tables"

local set = {}

---@class qhost.data.Set
---@field name string
---@field size number of its text
---@field count integer
---@field package parts qhost.data.Source[]
local Set = {}
Set.__index = Set

---@param index integer
---@return table
function Set:record(index)
  local part = 1
  while index > self.parts[part].count do
    index, part = index - self.parts[part].count, part + 1
  end
  return self.parts[part]:record(index)
end

---Fails now, not hours into a run, if a file was cut short.
function Set:check_ends()
  for _, part in ipairs(self.parts) do
    part:record(part.count)
  end
end

---Every record. The files are then closed.
---@return table[]
function Set:read_all()
  local records = {}
  for _, part in ipairs(self.parts) do
    for index = 1, part.count do
      records[#records + 1] = part:record(index)
    end
    part:close()
  end
  return records
end

---Appends the paths that `name` stands for: itself, those between its commas, or those that it matches.
---@param paths string[]
---@param name string
local function expand(paths, name)
  if files.exists(name) or not name:find "[,*?[~]" or name:find "^[^,*]*:[^/,]*%]$" then -- or a split's slice
    paths[#paths + 1] = name
  elseif name:find "," then
    for part in name:gmatch "[^,]+" do
      expand(paths, part:match "^ *(.*)")
    end
  else
    local found = native.glob(name)
    if not found[1] then fail("no file matches %s", name) end
    tables.extend(paths, found)
  end
end

---A checksum of the files that a `data=` setting names. Nil unless they are all plain files on this machine.
---@param name any
---@return string?
function set.digest(name)
  local paths, digests = {}, {}
  if type(name) ~= "string" or not pcall(expand, paths, name) then return nil end
  for i, path in ipairs(paths) do
    if (files.size(path) or 0) == 0 or files.is_folder(path) then return nil end
    digests[i] = files.digest(path, "sha256")
  end
  return digests[1] and table.concat(digests, ",")
end

---@param names string[]
---@param columns table<string, string>
---@param bytes? string stands in for a file's content
---@return qhost.data.Set
function set.open(names, columns, bytes)
  local self, paths = { name = table.concat(names, ","), size = 0, count = 0, parts = {} }, {}
  for _, name in ipairs(names) do
    expand(paths, name)
  end
  if not paths[1] then fail("'%s' names no file", self.name) end
  for i, path in ipairs(paths) do
    local part = source.open(path, columns, bytes)
    self.parts[i], self.size, self.count = part, self.size + part.size, self.count + part.count
  end
  return setmetatable(self, Set)
end

return set

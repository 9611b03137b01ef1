-- attach.jsonl: the changes that people made to a run, as Lua that makes them again.
local files = require "qhost.files"
local json = require "qhost.json"
local progress = require "qhost.progress"
local without_bom = require("qhost.text").without_bom

local journal = {}

local FILE = "/attach.jsonl"

---@class qhost.JournalEntry
---@field id integer
---@field after_step integer
---@field time? string
---@field typed? string
---@field changed string[] for people
---@field code string[] chunks, to be run in turn
---@field undo? string[] the same, for the plain values that it replaced
---@field withdraws? integer the entry that this one takes back

---@class qhost.Journal
---@field path string
---@field entries qhost.JournalEntry[] in the order in which they apply
local Journal = {}
Journal.__index = Journal

---@param entry any
---@return boolean
local function is_entry(entry)
  if type(entry) ~= "table" then return false end
  for key, kind in pairs { id = "number", after_step = "number", changed = "table", code = "table" } do
    if type(entry[key]) ~= kind then return false end
  end
  return true
end

---@param entry qhost.JournalEntry
function Journal:insert(entry)
  local at = #self.entries
  while at > 0 and self.entries[at].after_step > entry.after_step do
    at = at - 1
  end
  table.insert(self.entries, at + 1, entry)
end

---@return string
function Journal:text()
  local text = files.exists(self.path) and files.read(self.path) or ""
  return text:find "[^\n]$" and text .. "\n" or text
end

---@param folder string
---@return qhost.Journal
function journal.open(folder)
  local self, number = setmetatable({ path = folder .. FILE, entries = {} }, Journal), 0
  for line in without_bom(self:text()):gmatch "(.-)\n" do
    local ok, entry = pcall(json.decode, line)
    number = number + 1
    if ok and is_entry(entry) then
      self:insert(entry)
    elseif line:find "%S" then
      progress.sayf("warning: %s:%d is damaged, so that change is left out", self.path, number)
    end
  end
  return self
end

---@return integer
function Journal:next_id()
  local highest = 0
  for _, entry in ipairs(self.entries) do
    highest = math.max(highest, entry.id)
  end
  return highest + 1
end

---Writes the entry to the disk, whole or not at all.
---@param entry qhost.JournalEntry
function Journal:add(entry)
  entry.time = os.date "!%FT%TZ" --[[@as string]]
  files.write(self.path, self:text() .. json.encode(entry) .. "\n")
  self:insert(entry)
end

return journal

-- The changes that attached code made to a run: journalled, replayed on resume, and withdrawn if they break a step.
local kept_objects = require("qhost.run").kept_objects
local progress = require "qhost.progress"
local session = require "qhost.attach.session"
local snapshot = require "qhost.attach.snapshot"

local changes = {}

---@class qhost.Changes
---@field session qhost.Session
---@field journal qhost.Journal
---@field checkpointed { ids: table<string, true> } the entries that have been applied; saved in checkpoints
---@field applied table<integer, qhost.Change[]> since the recipe last started, by entry id
---@field has_caught_up? boolean
local Changes = {}
Changes.__index = Changes

---@param attached qhost.Session
---@param record qhost.Journal
---@return qhost.Changes
function changes.new(attached, record)
  local self = { session = attached, journal = record, applied = {} }
  self.checkpointed = attached.context.run:keep("qhost.attach", { ids = {} })
  return setmetatable(self, Changes)
end

---@param entry qhost.JournalEntry
---@return string
function changes.describe(entry)
  return ("after step %d: %s"):format(entry.after_step, table.concat(entry.changed, ", "))
end

---An id alone may be reused once someone has deleted a line of the journal.
---@param entry qhost.JournalEntry
---@return string
local function key_of(entry) return ("%d after %d"):format(entry.id, entry.after_step) end

---@param entry qhost.JournalEntry
---@param made qhost.Change[]
function Changes:note(entry, made)
  self.applied[entry.id], self.checkpointed.ids[key_of(entry)] = made, true
end

---@param entry qhost.JournalEntry
---@param made qhost.Change[]
function Changes:add(entry, made)
  self.journal:add(entry)
  self:note(entry, made)
  progress.say("attach: " .. changes.describe(entry))
end

---@param entry qhost.JournalEntry
function Changes:apply(entry)
  snapshot.apply(self.applied[entry.withdraws] or {}, "old")
  local ok, made = pcall(self.session.replay, self.session, entry)
  local remark = ok and "attach: again, %s" or "warning: attach: can't apply again what was changed %s (%s)"
  progress.sayf(remark, changes.describe(entry), tostring(made))
  self:note(entry, ok and made or {})
end

---Replays the entries from before the checkpoint. Plain settings and what run:keep holds keep the checkpoint's
---values, which are newer.
function Changes:catch_up()
  local earlier, config = {}, self.session.context.config
  for _, entry in ipairs(self.journal.entries) do
    earlier[#earlier + 1] = self.checkpointed.ids[key_of(entry)] and entry or nil
  end
  if #earlier == 0 then return end
  local restored = snapshot.take(
    { cfg = { get = function() return config end, set = error } },
    kept_objects(self.session.context.run),
    {}
  )
  for _, entry in ipairs(earlier) do
    self:apply(entry)
  end
  for _, change in ipairs(restored:changes()) do
    if change.owner and snapshot.literal(change.new, {}) then change.set(change.old) end
  end
end

---Applies what is due once `done` steps are done.
---@param done integer
function Changes:apply_due(done)
  if not self.has_caught_up then self:catch_up() end
  self.has_caught_up = true
  for _, entry in ipairs(self.journal.entries) do
    if entry.after_step <= done and not self.applied[entry.id] then self:apply(entry) end
  end
end

---@return boolean
function Changes:are_waiting()
  for _, entry in ipairs(self.journal.entries) do
    if not self.applied[entry.id] then return true end
  end
  return false
end

---The entries that an error now would be blamed on: those whose code is running, or else those that haven't been
---through a step yet. Call it while the failed code is on the stack.
---@param done integer
---@param message string the error, which still names the code if the library caught and raised it again
---@return qhost.JournalEntry[] latest first
function Changes:suspects(done, message)
  local on_stack, withdrawn, running, untried = {}, {}, {}, {}
  for level = 1, 1000 do
    on_stack[(debug.getinfo(level, "S") or { source = "" }).source] = true
  end
  for i = #self.journal.entries, 1, -1 do
    local entry = self.journal.entries[i]
    withdrawn[entry.withdraws or 0] = true
    if self.applied[entry.id] and not entry.withdraws and not withdrawn[entry.id] then
      local chunk = session.chunk_name(entry.id)
      running[#running + 1] = (on_stack[chunk] or message:find(chunk:sub(2), 1, true)) and entry or nil
      untried[#untried + 1] = entry.after_step == done and entry or nil
    end
  end
  return running[1] and { running[1] } or untried
end

---Journals that the entry is taken back, which takes effect when the recipe restarts.
---@param entry qhost.JournalEntry
---@param done integer
function Changes:withdraw(entry, done)
  for _, change in ipairs(self.applied[entry.id]) do
    if change.owner then change.set(change.old) end -- a table of the library's outlives the recipe
  end
  self.journal:add {
    id = self.journal:next_id(),
    after_step = done,
    withdraws = entry.id,
    changed = { "withdrew " .. table.concat(entry.changed, ", ") },
    code = entry.undo or {},
  }
end

return changes

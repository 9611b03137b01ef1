-- A run's checkpoints: numbered folders, each with the policy's state, run.json and their checksums.
local checksums = require "qhost.run.checksums"
local disk = require "qhost.disk"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local open_save = require("qhost.model.policy").open_save
local plain = require "qhost.run.plain"
local progress = require "qhost.progress"
local ranking = require "qhost.run.ranking"

local checkpoint = {}

-- Format 1 has no checksums, no score, and only the required fields of a qhost.Checkpoint. Format 2 has every file in
-- SHA256SUMS. Format 3 has the tensors' checksums in tensors.sfv, which a reader of format 2 wouldn't check.
local VERSION = 3
local STATE, DRAFT, TRASH = "run.json", "partial", "removed.partial"

---@class qhost.Checkpoint
---@field step integer the steps that are done
---@field config table<string, any> as the run was started
---@field once table<string, { result: any }> what run:once has done
---@field kept table<string, table> what run:keep was given
---@field inputs? qhost.Inputs
---@field moment? qhost.Moment
---@field recent? number[] the scores of the latest steps
---@field ranked_by? string the metric that they are of

---@class qhost.StoredCheckpoint
---@field path string
---@field step integer
---@field score? number only one that has a score can be the best
---@field ranked_by? string

---@class qhost.Checkpoints
---@field package folder string
---@field package known table<string, qhost.StoredCheckpoint> by path
---@field package damaged string[] the paths that `latest` passed over
local Checkpoints = {}
Checkpoints.__index = Checkpoints

---@class qhost.PendingSave
---@field checkpoints qhost.Checkpoints
---@field tensors? qhost.Save none if the policy wrote its own files
---@field stored qhost.StoredCheckpoint
---@field on_saved? function

---The checkpoint that is being written in the background. A process has one at a time.
---@type qhost.PendingSave?
local pending

---@param folder string
---@return qhost.Checkpoints
function checkpoint.open(folder)
  local settled, problem = pcall(checkpoint.settle) -- an earlier run's, perhaps in this very folder
  if not settled then progress.say("qhost: " .. tostring(problem)) end
  return setmetatable({ folder = folder, known = {}, damaged = {} }, Checkpoints)
end

---@param folder string
---@return string[] paths oldest first
---@return integer highest number, of the damaged ones too
local function list(folder)
  local paths, highest = {}, 0
  for _, name in ipairs(files.is_folder(folder) and files.list(folder) or {}) do
    local number, suffix = name:match "^(%d%d%d%d%d%d+)(.*)"
    if suffix == "" then paths[#paths + 1] = folder .. "/" .. name end
    highest = math.max(highest, tonumber(number) or 0)
  end
  table.sort(paths, function(a, b) return #a < #b or (#a == #b and a < b) end)
  return paths, highest
end

---@param path string
---@return { version: number, state: any, score: any }
local function read_header(path)
  local saved = json.read(path .. "/" .. STATE)
  if type(saved) ~= "table" or type(saved.version) ~= "number" then error(STATE .. " has no version", 0) end
  saved.score = plain.unpack(saved.score)
  return saved
end

---A type's name, or a table's fields. "*" stands for every field, and a final "?" marks one that may be absent.
local SHAPE = {
  step = "number",
  config = "table",
  once = { ["*"] = "table" },
  kept = { ["*"] = "table" },
  ["ranked_by?"] = "string",
  ["recent?"] = { ["*"] = "number" },
  ["inputs?"] = { ["model?"] = { weights = "string", config = { ["*"] = "string" } } },
  ["moment?"] = { math_random = "string", sample_calls = { ["*"] = "number" }, edits = "table" },
}

---@param value any
---@param shape string|table
---@param name string
local function check_shape(value, shape, name)
  local kind = type(shape) == "table" and "table" or shape
  if type(value) ~= kind then fail("%s has no %s at '%s'", STATE, kind, name) end
  for field, inner in pairs(type(shape) == "table" and shape or {}) do
    local key, optional = field:match "^(.-)(%??)$"
    if key == "*" then
      for each, item in pairs(value) do
        check_shape(item, inner, name .. "." .. tostring(each))
      end
    elseif value[key] ~= nil or optional == "" then
      check_shape(value[key], inner, name .. "." .. key)
    end
  end
end

---@param path string
---@param saved { version: number, state: any }
---@return qhost.Checkpoint
local function read_state(path, saved)
  if saved.version ~= 1 or checksums.exist(path) then checksums.verify(path, STATE) end
  local state = type(saved.state) == "table" and plain.unpack(saved.state) or {}
  check_shape(state, SHAPE, "state")
  if not (state.step >= 0 and state.step % 1 == 0) then error(STATE .. "'s step isn't a count", 0) end
  return state
end

---A checkpoint's state, or nil after saying how it is damaged.
---@param path string
---@return qhost.Checkpoint?
local function read_sound(path)
  local ok, found = pcall(read_header, path)
  if ok and found.version > VERSION then
    local message = "%s is in format %g, from a newer qhost; this one reads formats up to %d"
    fail(message, path, found.version, VERSION)
  end
  if ok then
    ok, found = pcall(read_state, path, found)
  end
  if ok then return found end
  if found == "interrupted" then error(found, 0) end
  progress.sayf("the checkpoint %s is damaged: %s", path, found)
  return nil
end

---The latest sound checkpoint, and the folder from which the policy can load its part. It changes no file.
---@return qhost.Checkpoint?, string?
function Checkpoints:latest()
  local paths = list(self.folder)
  for i = #paths, 1, -1 do
    local state = read_sound(paths[i])
    if state then return state, paths[i] end
    table.insert(self.damaged, paths[i])
  end
  if #paths == 0 then return nil end
  fail("every checkpoint in %s is damaged; restore one, or give another out=", self.folder)
end

---Takes the damaged checkpoints out of use. Only the user deletes them.
function Checkpoints:set_damaged_aside()
  for _, path in ipairs(self.damaged) do
    files.rename(path, path .. ".damaged")
    progress.sayf("it is kept as %s.damaged", path)
  end
  self.damaged = {}
end

---Drops what a save that was cut off has left.
function Checkpoints:clear_draft()
  files.remove(self.folder .. "/" .. DRAFT)
  files.remove(self.folder .. "/" .. TRASH)
end

---@param self qhost.Checkpoints
---@return qhost.StoredCheckpoint[] oldest first
local function stored(self)
  local all, known = {}, {}
  for _, path in ipairs((list(self.folder))) do
    known[path] = self.known[path]
    if not known[path] then
      local ok, saved = pcall(read_header, path)
      local step = ok and type(saved.state) == "table" and saved.state.step
      if type(step) == "number" then
        known[path] =
          { path = path, step = step, score = tonumber(saved.score), ranked_by = saved.state.ranked_by }
      elseif not read_sound(path) then
        table.insert(self.damaged, path)
      end
    end
    all[#all + 1] = known[path]
  end
  self.known = known
  self:set_damaged_aside()
  return all
end

---The one with the highest score on the metric that the run now ranks by; among equals, the latest.
---@param all qhost.StoredCheckpoint[]
---@return qhost.StoredCheckpoint?
local function best_of(all)
  local best, metric = nil, all[1] and all[#all].ranked_by
  for _, each in ipairs(all) do
    -- Earlier releases didn't name the metric, and had no evaluations.
    local is_alike = each.ranked_by == metric or not (each.ranked_by or ranking.is_evaluation(metric))
    local is_better = not (best and best.score) or (each.score and each.score >= best.score)
    if is_alike and is_better then best = each end
  end
  return best
end

---The best checkpoint that has a score, without reading its tensors. It may still be on its way to the disk.
---@return qhost.StoredCheckpoint?
function Checkpoints:leader()
  local all = stored(self)
  all[#all + 1] = pending and pending.checkpoints == self and pending.stored or nil
  local best = best_of(all)
  return best and (best.score or -math.huge) > -math.huge and best or nil
end

---@return boolean
function Checkpoints:is_last_scored()
  local all = stored(self)
  return (all[1] and all[#all].score or -math.huge) > -math.huge
end

---The best sound checkpoint.
---@return qhost.StoredCheckpoint?
function Checkpoints:best()
  checkpoint.settle()
  local best = best_of(stored(self))
  if not best or read_sound(best.path) then return best end
  table.insert(self.damaged, best.path)
  self:set_damaged_aside()
  return self:best()
end

---@param save qhost.PendingSave
---@param problem any
local function abort_save(save, problem)
  if save.tensors then save.tensors:close() end
  save.checkpoints:clear_draft()
  fail("step %d wasn't saved, and any checkpoint before it is whole: %s", save.stored.step, problem)
end

---@param save qhost.PendingSave
local function start_tensors(save)
  save.tensors:start(save.checkpoints.folder .. "/" .. DRAFT, save.stored.path)
end

---@param save qhost.PendingSave
---@param policy table
---@param packed table
local function write_draft(save, policy, packed)
  local folder = save.checkpoints.folder
  local draft = folder .. "/" .. DRAFT
  save.checkpoints:clear_draft()
  files.make_folder(draft)
  json.write(
    draft .. "/" .. STATE,
    { version = VERSION, state = packed, score = plain.pack(save.stored.score) }
  )
  read_header(draft) -- a state past JSON's limits must fail now, not when it is needed
  save.tensors = open_save(policy, draft, true)
  if not save.tensors then disk.with_room(policy.save_state, policy, draft) end
  checksums.write(draft)
  if save.tensors then return disk.with_room(start_tensors, save) end
  files.sync(draft)
  files.rename(draft, save.stored.path)
  files.sync(folder)
end

---Copies the policy's state, and leaves it to be written in the background. The new checkpoint appears by a
---rename, once it is durable. If anything fails, nothing of it is left.
---@param policy table
---@param packed table a qhost.Checkpoint, from plain.pack
---@param score? number
---@param on_saved? function called by `settle`, once the checkpoint is durable
function Checkpoints:begin_save(policy, packed, score, on_saved)
  checkpoint.settle()
  local path = ("%s/%06d"):format(self.folder, select(2, list(self.folder)) + 1)
  local save = { checkpoints = self, on_saved = on_saved }
  save.stored = { path = path, step = packed.step, score = score, ranked_by = packed.ranked_by }
  local begun, problem = pcall(write_draft, save, policy, packed)
  if not begun then abort_save(save, problem) end
  pending = save
  checkpoint.poll()
end

---Waits for the checkpoint that is being written, if there is one, and raises its failure.
function checkpoint.settle()
  local save, is_retry = pending, false
  if not save then return end
  pending = nil
  local saved, problem = pcall(disk.with_room, function()
    if not save.tensors then return end
    if is_retry then start_tensors(save) end
    is_retry = true
    save.tensors:finish()
    save.tensors:close()
  end)
  if not saved then abort_save(save, problem) end
  save.checkpoints.known[save.stored.path] = save.stored
  if save.on_saved then save.on_saved() end
end

---As `settle`, but only if the write has already ended.
function checkpoint.poll()
  if pending and (not pending.tensors or pending.tensors:is_done()) then checkpoint.settle() end
end

---Forgets the checkpoint that is being written, and leaves its folder alone.
function checkpoint.abandon()
  if pending and pending.tensors then pending.tensors:close() end
  pending = nil
end

---Removes all but the last `count` and the best.
---@param count integer
---@return integer removed
function Checkpoints:prune(count)
  local all, removed = stored(self), 0
  local best = best_of(all)
  for i = 1, #all - count do
    if all[i] ~= best then
      files.rename(all[i].path, self.folder .. "/" .. TRASH) -- so that a half-deleted one isn't taken for damaged
      files.remove(self.folder .. "/" .. TRASH)
      removed = removed + 1
    end
  end
  return removed
end

return checkpoint

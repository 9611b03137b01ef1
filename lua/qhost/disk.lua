-- A full disk. A run can free some of it, so a write that fails for want of room is tried again.
local disk = {}

---Deletes old checkpoints, and returns whether there were any. The latest run sets it.
---@type (fun(): boolean)?
disk.make_room = nil

---@param problem any
---@return boolean
local function is_full(problem)
  local text = tostring(problem)
  return (text:find "No space left" or text:find "quota exceeded") ~= nil
end

---@param write function it must leave nothing behind when it fails
---@param ... any its arguments
function disk.with_room(write, ...)
  local written, problem = pcall(write, ...)
  if written then return end
  if not (is_full(problem) and disk.make_room and disk.make_room()) then error(problem, 0) end
  write(...)
end

return disk

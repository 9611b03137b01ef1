-- Runs many functions at once as coroutines, each of which yields while it waits for work done elsewhere.
local tasks = {}

---Work under way, such as a call to Python. Items of one kind share their `wait_any`.
---@class qhost.Pending
---@field done fun(self: any): boolean
---@field wait_any? fun(list: qhost.Pending[], seconds: number) returns when one may be done, or after that long

local POLL_SECONDS = 0.05

---@type table<thread, true>
local is_task = setmetatable({}, { __mode = "k" })

---Inside a task, lets the others run until `pending` is done. Elsewhere it returns at once, and the caller blocks.
---@param pending qhost.Pending
function tasks.await(pending)
  ---@diagnostic disable-next-line: deprecated (LuaJIT 2.1 has it)
  if is_task[coroutine.running() or false] and coroutine.isyieldable() then coroutine.yield(pending) end
end

---@param awaited qhost.Pending[]
---@param seconds number
local function wait_any(awaited, seconds)
  local kinds, lists = {}, {}
  for _, pending in ipairs(awaited) do
    local kind = pending.wait_any
    if kind then
      if not lists[kind] then
        kinds[#kinds + 1], lists[kind] = kind, {}
      end
      table.insert(lists[kind], pending)
    end
  end
  for _, kind in ipairs(kinds) do
    kind(lists[kind], seconds / #kinds)
  end
end

---Calls `body(i)` for i from 1 to `count`, and returns when all have ended. The first error ends them all.
---@param count integer
---@param body fun(index: integer)
---@param work? fun(unfinished: integer): boolean does some of what they wait for, or returns false if it has none
function tasks.run(count, body, work)
  local waiting = {}
  for index = 1, count do
    waiting[index] = { thread = coroutine.create(body), index = index }
    is_task[waiting[index].thread] = true
  end
  while true do
    local left, awaited, has_moved = {}, {}, false
    for _, task in ipairs(waiting) do
      if not task.pending or task.pending:done() then
        local ok, result = coroutine.resume(task.thread, task.index)
        if not ok then error(result, 0) end
        task.pending, has_moved = result, true
      end
      if coroutine.status(task.thread) ~= "dead" then
        left[#left + 1], awaited[#awaited + 1] = task, task.pending
      end
    end
    if #left == 0 then return end
    waiting = left
    local has_worked = work and work(#left)
    wait_any(awaited, (has_worked or has_moved) and 0 or POLL_SECONDS)
  end
end

return tasks

-- What an attached session offers beside the recipe's own names.
local changes = require "qhost.attach.changes"
local fail = require "qhost.fail"
local json = require "qhost.json"
local rules = require "qhost.attach.rules"
local tables = require "qhost.tables"
local typed = require "qhost.repl.typed"

local commands = {}

local OVERVIEW = [[
What you type runs inside the job, between two steps. It sees the recipe's top-level locals.
  cfg.entropy_bonus = 0.05          changes a setting: a number, a schedule's text or a function(step)
  function reward(text) ... end     replaces one of the recipe's functions
  policy:sample({ ids }, { ... })   only looks, like any input that assigns nothing of the run's
  metrics(), metrics(step)          the metrics of the latest step, or of another
  changes()                         lists the journal, which a resumed run applies again
  checkpoint()                      saves one now
  pause(), continue(), stop()       stop() ends the loop, and the recipe goes on to its end
  help(x)                           describes a module, a function or an object
Where the recipe has a local of the same name, write attach.stop(). Ctrl-C stops a call, and Ctrl-D detaches.]]

---@param folder string
---@param step? integer
---@return table<string, any>?
local function read_metrics(folder, step)
  if step ~= nil and type(step) ~= "number" then fail "metrics: expected a step's number" end
  local found
  for line in io.lines(folder .. "/metrics.jsonl") do
    if not step or (line:find(('"step":%d[,}]'):format(step)) and json.decode(line).step == step) then
      found = line
    end
  end
  return found and json.decode(found)
end

---@param context qhost.RunContext
---@param entries qhost.JournalEntry[]
---@param defer fun(name: string) queues a command until the input has succeeded
---@return table<string, any>
function commands.offer(context, entries, defer)
  local attach, help = {}, typed.helper(OVERVIEW)
  function attach.help(...)
    local hidden = rules.hidden_by[(...)]
    if hidden then return help(hidden) end
    return help(...)
  end
  for _, name in ipairs { "checkpoint", "pause", "continue", "stop" } do
    attach[name] = function() defer(name) end
  end
  function attach.metrics(step) return read_metrics(context.folder, step) end
  function attach.changes()
    for _, entry in ipairs(entries) do
      print(changes.describe(entry))
    end
  end
  local offered = { attach = attach, q = require "qhost", cfg = context.config, run = context.run }
  offered.policy, offered.model = context.policy, context.policy.model
  offered.os = setmetatable({ exit = rules.refuse_exit }, { __index = os }) -- also for code that runs in a step
  return tables.merge(offered, attach)
end

return commands

-- For callbacks whose failure must not stop a run.
local attempt = require "qhost.attempt"
local progress = require "qhost.progress"

---@param what string the callback's output, for the warning
---@param start fun(context: qhost.RunContext): qhost.Callback
---@return fun(context: qhost.RunContext): qhost.Callback start the same, but it warns once instead of raising
return function(what, start)
  return function(context)
    local has_warned = false
    local function try(work, ...)
      local ok, result = attempt(work, ...)
      if ok then return result end
      if not has_warned then
        progress.sayf("warning: the run goes on, but %s may be out of date: %s", what, result)
      end
      has_warned = true
    end

    local guarded = {}
    for name, hook in pairs(try(start, context) or {}) do
      guarded[name] = function(...) try(hook, ...) end
    end
    return guarded
  end
end

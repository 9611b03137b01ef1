-- The loaded models, so that a recipe that is run again in this process needn't load its model again.
local launch = require "qhost.launch"

local bases = {}

---@type table<qhost.Model, string>
local keys = setmetatable({}, { __mode = "k" }) -- how each was loaded

---@type table<qhost.Model, true>
local offered = {}

---@type { latest?: qhost.Model, before_load?: function }
local held = {}

---@param model qhost.Model
---@param key string
function bases.add(model, key)
  keys[model] = key
  held.latest = launch.interactive and model or nil -- a recipe may keep it where the REPL can't see
end

---Lets q.load return each of the models that exist now, once, until bases.withdraw.
---@param before_load? function frees what the last recipe left. It isn't called if the new one fails before q.load
function bases.offer(before_load)
  held.before_load = before_load
  for model in pairs(keys) do
    offered[model] = true
  end
end

function bases.withdraw()
  offered, held.before_load = {}, nil
end

---@param key string
---@return qhost.Model? model as it was when it had just been loaded
function bases.take(key)
  local before_load = held.before_load
  held.before_load = nil
  if before_load then before_load() end
  for model in pairs(offered) do
    if keys[model] == key and pcall(model.memory, model) then -- which fails once it is closed
      offered[model], model._sampler.calls = nil, 0
      return model
    end
  end
  offered, held.latest = {}, nil -- the new one may need their memory
  return nil
end

return bases

-- What `require "qhost"` gives a recipe.
local json = require "qhost.json"
local options = require "qhost.options"
local python = require "qhost.python"

require("qhost.model.policy").open_rollouts = require("qhost.rollout").open

local q = {
  agent = require("qhost.rl.agent").new,
  based_on = require("qhost.recipe").based_on,
  config = require "qhost.config",
  data = require "qhost.data",
  env = {
    mario = require "qhost.mario",
    nes = require "qhost.nes",
    openenv = require("qhost.environments").openenv,
    reasoning_gym = require("qhost.environments").reasoning_gym,
    player = require("qhost.rl.player").configured,
  },
  evaluate = require("qhost.evaluation").measure,
  fixed = require("qhost.setting").fixed,
  game = require "qhost.game",
  json = {
    decode = json.decode,
    encode = json.encode,
    null = json.null,
    object = json.object,
    read = json.read,
    write = json.write,
  },
  load = require("qhost.model").load,
  plot = require "qhost.plot",
  python = { func = python.func, kwargs = python.kwargs },
  random = require "qhost.random",
  reward = require "qhost.reward",
  rl = require "qhost.rl",
  run = require("qhost.run").open,
  schedule = require "qhost.schedule",
  setting = require("qhost.setting").new,
  trial = require "qhost.trial",
}

---Makes an unknown field of `library` an error.
---@param name string
---@param library table
local function make_strict(name, library)
  setmetatable(library, {
    __index = function(_, key)
      error(("%s has no field '%s'%s"):format(name, tostring(key), options.suggest(key, library)), 2)
    end,
  })
end

for name, field in pairs(q) do
  if type(field) == "table" then make_strict("q." .. name, field) end
end
make_strict("q", q)

return q

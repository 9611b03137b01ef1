-- Environments of the Python ecosystem. Each gives a `make(seed)` for player:play_groups.
local answers = require "qhost.answers"
local fail = require "qhost.fail"
local json = require "qhost.json"
local options = require "qhost.options"
local python = require "qhost.python"

local environments = {}

local MAX_SESSIONS = 1024 -- that wait for the server at once

---An observation as text: its only field, or else all of them as JSON.
---@param observation table
---@return string
local function show(observation)
  observation.metadata = next(type(observation.metadata) == "table" and observation.metadata or {})
      and observation.metadata
    or nil
  local keys = json.keys(observation)
  return #keys == 1 and type(observation[keys[1]]) == "string" and observation[keys[1]]
    or json.encode(observation)
end

---@param text string
---@return table action an empty one, which the server refuses, unless the text is a JSON object
local function json_action(text)
  local ok, action = pcall(json.decode, answers.submitted(text))
  return ok and json.is_object(action) and action or json.object()
end

---@class qhost.OpenEnvOptions
---@field action? string|fun(text: string): table the field that takes the model's text, or what makes an action of it
---@field observe? string|fun(observation: table): string the field that the model sees, or what makes text of them all
---@field reset? table arguments beside the seed
---@field timeout? number seconds for each reply

local OPENENV = {
  action = { type = "string|function" },
  observe = { type = "string|function", default = show },
  reset = { type = "table", default = {} },
  timeout = { type = "number", min = 0.001, default = 60 },
}

---Sessions on an OpenEnv server. An action that the server finds invalid earns 0, and the model is shown why.
---@param url string
---@param opts? qhost.OpenEnvOptions
---@return fun(seed: integer): qhost.Environment make
function environments.openenv(url, opts)
  local o = options.check("q.env.openenv", opts, OPENENV)
  if type(url) ~= "string" or not url:find "^https?://" then
    fail "q.env.openenv: expected the server's URL"
  end
  local reset = python.func(
    "qhost.environments:reset",
    { name = "OpenEnv at " .. url, threads = MAX_SESSIONS, timeout = 2 * o.timeout }
  )
  local step, close = reset:sibling "qhost.environments:step", reset:sibling "qhost.environments:close"
  local action, sessions = o.action or reset:sibling "qhost.environments:action_field"(url) or json_action, 0

  return function(seed)
    sessions = sessions + 1
    local session, arguments = sessions, json.object(json.copy(o.reset))
    arguments.seed = seed
    local latest, environment = reset:start(session, url, o.timeout, arguments), { concurrent = true }
    function environment.observe()
      local result = latest:result()
      if result.refusal then return result.refusal end
      if type(o.observe) == "function" then return o.observe(result.observation) end
      return result.observation[o.observe]
        or fail("q.env.openenv: there is no '%s' in %s", o.observe, json.encode(result.observation))
    end
    function environment.step(_, text)
      latest:result()
      latest = step:start(session, type(action) == "function" and action(text) or { [action] = text })
      local result = latest:result()
      return result.reward == true and 1 or result.reward, result.done
    end
    function environment.close()
      latest:outcome()
      close(session)
    end
    return environment
  end
end

---Problems of one reasoning-gym task, each an episode of one turn with the task's own score.
---@param task string such as "leg_counting"
---@param config? table the task's settings
---@return fun(seed: integer): qhost.Environment make
function environments.reasoning_gym(task, config)
  config = json.object(json.copy(config or {}))
  local ask = python.func("qhost.environments:gym_question", { name = "reasoning-gym", retries = 1 })
  local score = ask:sibling "qhost.environments:gym_score"
  ask(task, config, 0) -- a wrong name or setting fails now
  return function(seed)
    local question = ask:start(task, config, seed)
    return {
      concurrent = true,
      observe = function() return question:result() end,
      step = function(_, text) return score(task, config, seed, answers.submitted(text)), true end,
    }
  end
end

return environments

-- Plays many environments at once with a policy.
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local options = require "qhost.options"
local tables = require "qhost.tables"
local tasks = require "qhost.tasks"
local transcript = require "qhost.rl.transcript"
local turns = require "qhost.rl.turns"

local player = {}

---@class qhost.Environment
---@field observe fun(self: any): string
---@field step fun(self: any, action: string): number, boolean the reward, and whether the episode is over
---@field reset? fun(self: any)
---@field clone? fun(self: any): qhost.Environment
---@field close? fun(self: any)
---@field concurrent? boolean it shares no state with others, so its episode needn't keep in step with theirs
---@field gif? fun(self: any): string an animation of the episode so far

---@class qhost.Episode
---@field reward number
---@field turns qhost.Sequence[] what to train on; with history, a single sequence
---@field frames { text: string, action: string, reward: number }[] one for each step of the environment
---@field environment any
---@field finish "stop"|"length" the second if the turns ran out before the environment ended

---@class qhost.PlayerOptions
---@field buttons? string[] without them, an action is free text
---@field history? boolean
---@field plan? integer the buttons that one turn writes
---@field instructions? string
---@field chat? boolean
---@field max_turns? integer
---@field max_tokens? integer
---@field stop? string|integer|(string|integer)[]

local PLAYER_OPTIONS = {
  buttons = { type = "table" },
  history = { type = "boolean", default = false },
  plan = { type = "integer", min = 1 },
  instructions = { type = "string", default = "" },
  chat = { type = "boolean", default = false },
  max_turns = { type = "integer", min = 1 },
  max_tokens = { type = "integer", min = 1 },
  stop = { type = "string|integer|table" },
}
local PLAY_OPTIONS = { temperature = { type = "number", min = 0, default = 1 } }
local DEFAULT_MAX_TURNS, DEFAULT_MAX_TOKENS = 1000, 64

---@class qhost.Player
---@field package policy table
---@field package tokenizer qhost.Tokenizer
---@field package instructions string
---@field package transcript? qhost.Transcript for a chat
---@field package history boolean
---@field package max_turns number
---@field package max_tokens integer
---@field package stop any
---@field package allowed? integer[]
---@field package id_of table<string, integer>
---@field package button_of table<integer, string>
local Player = {}
Player.__index = Player

---@param caller string
---@param policy table
---@param tokenizer qhost.Tokenizer?
---@param o qhost.PlayerOptions
---@return qhost.Player
local function make(caller, policy, tokenizer, o)
  if not tokenizer then error(caller .. ": the model has no tokenizer, so it can't read observations", 0) end
  local self = setmetatable({
    policy = policy,
    tokenizer = tokenizer,
    instructions = o.instructions or "",
    transcript = o.chat and transcript.new(tokenizer) or nil,
    history = o.history,
    max_turns = o.max_turns or math.huge,
    max_tokens = o.buttons and (o.plan or 1) or o.max_tokens or DEFAULT_MAX_TOKENS,
    stop = o.stop,
    allowed = o.buttons and {},
    id_of = {},
    button_of = {},
  }, Player)
  for index, button in ipairs(o.buttons or {}) do
    local ids = tokenizer:encode(button)
    if #ids ~= 1 or self.button_of[ids[1]] then
      fail("%s: the button '%s' must be one token, and no other button's", caller, button)
    end
    self.allowed[index], self.id_of[button], self.button_of[ids[1]] = ids[1], ids[1], button
  end
  return self
end

---A player that presses buttons or writes text, turn by turn or as a plan.
---@param policy qhost.Policy
---@param opts? qhost.PlayerOptions
---@return qhost.Player
function player.configured(policy, opts)
  local o = options.check("q.env.player", opts, PLAYER_OPTIONS)
  local fault = (type(policy) ~= "table" or not policy.sample) and "expected a policy, then options"
    or o.buttons and #o.buttons == 0 and "'buttons' must be a list of one or more"
    or o.buttons and (o.max_tokens or o.stop) and "'max_tokens' and 'stop' are for free text, not buttons"
    or o.plan and not o.buttons and "a plan needs 'buttons'"
  if fault then error("q.env.player: " .. fault, 0) end
  o.max_turns = o.max_turns or (o.plan and 1 or DEFAULT_MAX_TURNS)
  return make("q.env.player", policy, (policy.model or policy).tokenizer, o)
end

---A player that presses one button a turn, with no history and no limit.
---@param policy table
---@param tokenizer qhost.Tokenizer?
---@param buttons string[]
---@return qhost.Player
function player.new(policy, tokenizer, buttons)
  return make("q.rl.player", policy, tokenizer, { buttons = buttons })
end

---The prompt of a turn that follows no other.
---@param self qhost.Player
---@param observation string
---@return integer[]
local function opening(self, observation)
  local text = self.instructions .. observation
  if not self.transcript then return self.tokenizer:encode(text) end
  return self.transcript:opening { { role = "user", content = text } }
end

---The sequence of a first turn on which these buttons are pressed, for imitation.
---@param observation string
---@param buttons string|string[] one, or a plan
---@return qhost.Sequence
function Player:turn(observation, buttons)
  local tokens, mask = opening(self, observation), {}
  for i = 1, #tokens do
    mask[i] = 0
  end
  for _, button in ipairs(type(buttons) == "table" and buttons or { tostring(buttons) }) do
    tokens[#tokens + 1] = self.id_of[button] or error(("turn: '%s' is not a button"):format(button), 2)
    mask[#tokens] = 1
  end
  return { tokens = tokens, mask = mask, allowed = self.allowed }
end

---@param environment any
---@param method string
---@param index integer
---@param advice? string
local function require_method(environment, method, index, advice)
  local kind = type(environment)
  if (kind ~= "table" and kind ~= "userdata") or not environment[method] then
    fail("play: environment %d has no method '%s'%s", index, method, advice or "")
  end
end

---@param environment qhost.Environment
---@return string
local function observe(environment)
  local observation = environment:observe()
  if type(observation) ~= "string" then
    fail("play: an environment's observe returned %s, not a string", type(observation))
  end
  return observation
end

---@param episode qhost.Episode
---@param observation string
---@param action string
---@return boolean done
local function act(episode, observation, action)
  local given, done = episode.environment:step(action)
  local reward = tonumber(given)
  if not (reward and is_finite(reward)) then
    local message = "play: an environment's step %d returned the reward %s, not a finite number"
    fail(message, #episode.frames + 1, tostring(given))
  end
  episode.reward = episode.reward + reward
  episode.frames[#episode.frames + 1] = { text = observation, action = action, reward = reward }
  return done
end

---Carries out what the model wrote. Buttons after the episode's end had no effect, so they aren't trained on.
---@param self qhost.Player
---@param episode qhost.Episode
---@param observation string
---@param turn qhost.Sequence
---@param first integer the position of the first token written
---@return boolean done
local function carry_out(self, episode, observation, turn, first)
  if not self.allowed then return act(episode, observation, turn.text) end
  local done = false
  for at = first, #turn.tokens do
    if done then
      turn.mask[at] = 0
    else
      local seen = at == first and observation or observe(episode.environment)
      done = act(episode, seen, self.button_of[turn.tokens[at]])
    end
  end
  return done
end

---Awaiting this yields once, so that every other task runs first.
---@type qhost.Pending
local YIELD = { done = function() return true end }

---@param self qhost.Player
---@param episode qhost.Episode
---@param openings table<string, integer[]> those that any episode has seen
---@param generate qhost.Generate
local function play(self, episode, openings, generate)
  local count, done = 0, false
  while not done and count < self.max_turns do
    local observation, turn = observe(episode.environment), self.history and episode.turns[1]
    local added
    if not turn then
      openings[observation] = openings[observation] or opening(self, observation)
      turn, added = { tokens = {} }, openings[observation]
      episode.turns[#episode.turns + 1] = turn
    elseif self.transcript then
      added =
        self.transcript:continuation(turn.tokens[#turn.tokens], { { role = "user", content = observation } })
    else
      added = self.tokenizer:encode(observation)
    end
    local first = #tables.extend(turn.tokens, added) + 1
    generate(turn)
    count, done = count + 1, carry_out(self, episode, observation, turn, first)
    -- Environments may share a world, so all of them step before any is observed again.
    if not done and episode.environment.concurrent ~= true then tasks.await(YIELD) end
  end
  episode.finish = done and "stop" or "length"
end

---Plays each environment from where it stands to its end, all in step unless they are `concurrent`.
---@param environments qhost.Environment[]
---@param opts? { temperature?: number }
---@return qhost.Episode[]
function Player:play(environments, opts)
  options.check_self(self, Player, "player", "play")
  local o = options.check("play", opts, PLAY_OPTIONS)
  local sampling =
    { max_tokens = self.max_tokens, allowed = self.allowed, stop = self.stop, temperature = o.temperature }
  local episodes, openings, in_lockstep = {}, {}, false
  for index, environment in ipairs(environments) do
    require_method(environment, "observe", index)
    require_method(environment, "step", index)
    episodes[index] = { reward = 0, turns = {}, frames = {}, environment = environment }
    in_lockstep = in_lockstep or environment.concurrent ~= true
  end
  local function play_one(index, generate) play(self, episodes[index], openings, generate) end
  turns.play(self.policy, sampling, #episodes, play_one, in_lockstep)
  return episodes
end

---@param environments qhost.Environment[]
---@param size integer
---@param copies qhost.Environment[] to fill
local function clone_each(environments, size, copies)
  for index, environment in ipairs(environments) do
    require_method(environment, "clone", index, "; give a function that makes one from a seed, and 'seeds'")
    for _ = 1, size do
      local clone = environment:clone()
      if rawequal(clone, environment) then fail "play_groups: an environment's clone returned itself" end
      copies[#copies + 1] = clone or fail "play_groups: an environment's clone returned nothing"
    end
  end
end

---@param new fun(seed: any): qhost.Environment
---@param seeds any[]
---@param size integer
---@param copies qhost.Environment[] to fill
local function make_each(new, seeds, size, copies)
  local first_seen, is_made = {}, {}
  tasks.run(#seeds * size, function(index)
    local group = math.ceil(index / size)
    local environment = new(seeds[group])
    require_method(environment, "observe", index)
    if is_made[environment] then fail "play_groups: the function must make a new environment each time" end
    copies[index], is_made[environment] = environment, true
    local observation = observe(environment)
    first_seen[group] = first_seen[group] or observation
    if observation ~= first_seen[group] then
      local message =
        "play_groups: two environments of seed %s start differently, so they are no group: %q and %q"
      fail(message, seeds[group], first_seen[group]:sub(1, 200), observation:sub(1, 200))
    end
  end)
end

local GROUP_OPTIONS = { temperature = PLAY_OPTIONS.temperature, seeds = { type = "table" } }

---A group of `size` episodes for each environment, played on its clones. Where there is no `clone`, give a function:
---it makes `size` environments from each of `seeds`, which are closed afterwards.
---@param environments qhost.Environment[]|fun(seed: any): qhost.Environment
---@param size integer
---@param opts? { temperature?: number, seeds?: any[] }
---@return qhost.Group[]
function Player:play_groups(environments, size, opts)
  options.check_self(self, Player, "player", "play_groups")
  options.check("play_groups", { size = size }, { size = { type = "integer", min = 1, required = true } })
  local o, copies, groups = options.check("play_groups", opts, GROUP_OPTIONS), {}, {}
  if (type(environments) == "function") ~= (o.seeds ~= nil) then
    fail "play_groups: give a list of environments, or a function that makes one and the option 'seeds'"
  end
  local function play_all()
    if type(environments) == "function" then
      make_each(environments, o.seeds, size, copies)
    else
      clone_each(environments, size, copies)
    end
    for index, episode in ipairs(self:play(copies, { temperature = o.temperature })) do
      local group = math.ceil(index / size)
      groups[group] = groups[group] or {}
      table.insert(groups[group], episode)
    end
  end
  if not o.seeds then
    play_all()
    return groups
  end
  local ok, failure = pcall(play_all)
  local function close(index) return copies[index] and copies[index].close and copies[index]:close() end
  local closed, close_failure = pcall(tasks.run, #o.seeds * size, close)
  if not (ok and closed) then error(failure or close_failure, 0) end
  return groups
end

return player

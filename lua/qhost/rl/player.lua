-- Plays many environments at once with a policy, which it reaches only through policy:sample.
local options = require "qhost.options"
local transcript = require "qhost.rl.transcript"

local player = {}

---@class qhost.Environment
---@field observe fun(self: any): string
---@field step fun(self: any, action: string): number, boolean the reward, and whether the episode is over
---@field reset? fun(self: any)
---@field clone? fun(self: any): qhost.Environment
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
---@field package transcript qhost.Transcript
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
    transcript = transcript.new(tokenizer, o.instructions or "", o.chat or false),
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
      error(("%s: the button '%s' must be one token, and no other button's"):format(caller, button), 0)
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

---The sequence of a first turn on which these buttons are pressed, for imitation.
---@param observation string
---@param buttons string|string[] one, or a plan
---@return qhost.Sequence
function Player:turn(observation, buttons)
  local tokens, mask = self.transcript:opening(observation), {}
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
local function require_method(environment, method, index)
  local kind = type(environment)
  if (kind ~= "table" and kind ~= "userdata") or not environment[method] then
    error(("play: environment %d has no method '%s'"):format(index, method), 0)
  end
end

---@param environment qhost.Environment
---@return string
local function observe(environment)
  local observation = environment:observe()
  if type(observation) ~= "string" then
    error(("play: an environment's observe returned %s, not a string"):format(type(observation)), 0)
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
  if not reward or reward - reward ~= 0 then
    local message = "play: an environment's step %d returned the reward %s, not a finite number"
    error(message:format(#episode.frames + 1, tostring(given)), 0)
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

---Plays each environment from where it stands to its end, all in step, with one call of the sampler a turn.
---@param environments qhost.Environment[]
---@param opts? { temperature?: number }
---@return qhost.Episode[]
function Player:play(environments, opts)
  options.check_self(self, Player, "player", "play")
  local o = options.check("play", opts, PLAY_OPTIONS)
  local sampling =
    { max_tokens = self.max_tokens, allowed = self.allowed, stop = self.stop, temperature = o.temperature }
  local episodes, openings = {}, {}
  for index, environment in ipairs(environments) do
    require_method(environment, "observe", index)
    require_method(environment, "step", index)
    episodes[index] = { reward = 0, turns = {}, frames = {}, environment = environment, finish = "stop" }
  end

  local playing, turns = episodes, 0
  while #playing > 0 and turns < self.max_turns do
    local observations, prompts, still_playing = {}, {}, {}
    for index, episode in ipairs(playing) do
      local observation, previous = observe(episode.environment), self.history and episode.turns[1]
      if not (previous or openings[observation]) then
        openings[observation] = self.transcript:opening(observation)
      end
      observations[index] = observation
      prompts[index] = previous and self.transcript:continuation(previous, observation)
        or openings[observation]
    end
    for index, samples in ipairs(self.policy:sample(prompts, sampling)) do
      local episode, turn = playing[index], samples[1]
      if self.history and episode.turns[1] then transcript.inherit(turn, table.remove(episode.turns)) end
      episode.turns[#episode.turns + 1] = turn
      local done = carry_out(self, episode, observations[index], turn, #prompts[index] + 1)
      if not done then still_playing[#still_playing + 1] = episode end
    end
    playing, turns = still_playing, turns + 1
  end
  for _, episode in ipairs(playing) do
    episode.finish = "length"
  end
  return episodes
end

---A group of `size` episodes for each environment, played on its clones.
---@param environments qhost.Environment[]
---@param size integer
---@param opts? { temperature?: number }
---@return qhost.Group[]
function Player:play_groups(environments, size, opts)
  options.check_self(self, Player, "player", "play_groups")
  options.check("play_groups", { size = size }, { size = { type = "integer", min = 1, required = true } })
  local clones, groups = {}, {}
  for index, environment in ipairs(environments) do
    require_method(environment, "clone", index)
    groups[index] = {}
    for _ = 1, size do
      local clone = environment:clone()
      if rawequal(clone, environment) then error("play_groups: an environment's clone returned itself", 0) end
      clones[#clones + 1] = clone or error("play_groups: an environment's clone returned nothing", 0)
    end
  end
  for index, episode in ipairs(self:play(clones, opts)) do
    table.insert(groups[math.ceil(index / size)], episode)
  end
  return groups
end

return player

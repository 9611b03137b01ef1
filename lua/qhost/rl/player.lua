-- Plays environments with a policy, one button a turn.
local options = require "qhost.options"

local player = {}

---@class qhost.Environment
---@field observe fun(self: any): string
---@field step fun(self: any, button: string): number, boolean

---Plays environments with a policy. Each turn is one sequence: the observation, then one button's token.
---@class qhost.Player
---@field package policy table
---@field package tokenizer table
---@field package allowed integer[]
---@field package id_of table<string, integer>
---@field package button_of table<integer, string>
local Player = {}
Player.__index = Player

---@param policy table
---@param tokenizer table
---@param buttons string[]
---@return qhost.Player
function player.new(policy, tokenizer, buttons)
  if not tokenizer then error("q.rl.player: the model has no tokenizer, so it can't read observations", 0) end
  local self = { policy = policy, tokenizer = tokenizer, allowed = {}, id_of = {}, button_of = {} }
  for index, button in ipairs(buttons) do
    local ids = tokenizer:encode(button)
    if #ids ~= 1 or self.button_of[ids[1]] then
      error(("q.rl.player: the button '%s' must be one token, and no other button's"):format(button), 0)
    end
    self.allowed[index], self.id_of[button], self.button_of[ids[1]] = ids[1], ids[1], button
  end
  return setmetatable(self, Player)
end

---The sequence of a turn on which `button` is pressed, for imitation.
---@param observation string
---@param button string
---@return table
function Player:turn(observation, button)
  local tokens, mask = self.tokenizer:encode(observation), {}
  for i = 1, #tokens do
    mask[i] = 0
  end
  tokens[#tokens + 1] = self.id_of[button] or error(("turn: '%s' is not a button"):format(button), 2)
  mask[#tokens] = 1
  return { tokens = tokens, mask = mask, allowed = self.allowed }
end

---Plays each environment to its end, all of them in step, with one call of the sampler a turn.
---@param environments qhost.Environment[]
---@param opts? { temperature?: number }
---@return { reward: number, turns: table[], environment: any }[] episodes
function Player:play(environments, opts)
  local o = options.check("play", opts, { temperature = { type = "number", min = 0, default = 1 } })
  local sampling = { max_tokens = 1, allowed = self.allowed, temperature = o.temperature }
  local episodes, encoded = {}, {}
  for index, environment in ipairs(environments) do
    episodes[index] = { reward = 0, turns = {}, environment = environment }
  end
  local playing = episodes
  while #playing > 0 do
    local prompts, still_playing = {}, {}
    for index, episode in ipairs(playing) do
      local observation = episode.environment:observe()
      encoded[observation] = encoded[observation] or self.tokenizer:encode(observation)
      prompts[index] = encoded[observation]
    end
    for index, samples in ipairs(self.policy:sample(prompts, sampling)) do
      local episode, turn = playing[index], samples[1]
      local reward, done = episode.environment:step(self.button_of[turn.tokens[#turn.tokens]])
      episode.reward, episode.turns[#episode.turns + 1] = episode.reward + reward, turn
      if not done then still_playing[#still_playing + 1] = episode end
    end
    playing = still_playing
  end
  return episodes
end

return player

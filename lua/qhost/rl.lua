-- The parts of an RL loop: groups, advantages, dynamic sampling, and playing an environment.
local options = require "qhost.options"
local progress = require "qhost.progress"

local rl = {}

---A member of a group: a sequence with a reward, or an episode, whose turns are sequences.
---@class qhost.Rollout
---@field reward number
---@field turns? table[]
---@field [string] any

---@alias qhost.Group qhost.Rollout[]

local EPSILON = 1e-6

---The mean of the rewards, and their standard deviation with Bessel's correction.
---@param caller string
---@param group qhost.Group
---@return number mean, number std
local function moments(caller, group)
  local sum, squares = 0, 0
  for index, member in ipairs(group) do
    local reward = member.reward
    if type(reward) ~= "number" or reward - reward ~= 0 then
      local shown = type(reward) == "string" and "a string" or tostring(reward)
      error(("q.rl.%s: the reward of member %d is %s, not a finite number"):format(caller, index, shown), 0)
    end
    sum = sum + reward
  end
  if #group < 2 then return sum, 0 end
  for _, member in ipairs(group) do
    squares = squares + (member.reward - sum / #group) ^ 2
  end
  return sum / #group, math.sqrt(squares / (#group - 1))
end

---Whether the rewards differ by more than rounding. If they don't, the group teaches nothing.
---@param group qhost.Group
---@return boolean
function rl.has_variance(group)
  local mean, std = moments("has_variance", group)
  return std > 1e-12 * math.abs(mean)
end

---Gives each sequence of the group its `advantage`, and appends it to `batch`.
---@param group qhost.Group
---@param batch? table[]
---@param opts? { normalize?: boolean } false leaves out the division by the standard deviation
---@return table[] batch
function rl.add_advantages(group, batch, opts)
  local o = options.check("q.rl.add_advantages", opts, { normalize = { type = "boolean", default = true } })
  local mean, std = moments("add_advantages", group)
  local scale = not rl.has_variance(group) and 0 or o.normalize and 1 / (std + EPSILON) or 1
  batch = batch or {}
  for _, member in ipairs(group) do
    for _, sequence in ipairs(member.turns or { member }) do
      sequence.advantage = (member.reward - mean) * scale
      batch[#batch + 1] = sequence
    end
  end
  return batch
end

---@class qhost.RewardStats
---@field reward_mean number
---@field reward_std number
---@field zero_variance_groups number a share

---@param groups qhost.Group[]
---@return qhost.RewardStats
function rl.reward_stats(groups)
  local members, flat = {}, 0
  for _, group in ipairs(groups) do
    flat = flat + (rl.has_variance(group) and 0 or 1)
    for _, member in ipairs(group) do
      members[#members + 1] = member
    end
  end
  local mean, std = moments("reward_stats", members)
  return { reward_mean = mean, reward_std = std, zero_variance_groups = flat / math.max(#groups, 1) }
end

local DYNAMIC_SAMPLING = {
  groups = { type = "integer", min = 1, required = true },
  max_rounds = { type = "integer", min = 1, default = 3 },
}

---DAPO's dynamic sampling: draws groups until enough of them have variance, or the rounds run out.
---If none has any, one flat group is kept, so that the step still runs and is measured.
---@param draw fun(count: integer): qhost.Group[]
---@param opts { groups: integer, max_rounds?: integer }
---@return qhost.Group[] kept, qhost.Group[] drawn
function rl.dynamic_sampling(draw, opts)
  local o = options.check("q.rl.dynamic_sampling", opts, DYNAMIC_SAMPLING)
  local kept, drawn = {}, {}
  for _ = 1, o.max_rounds do
    -- As many as should fill the gap, at the rate of success so far.
    local count = math.min(o.groups, math.ceil((o.groups - #kept) * (#drawn + 1) / (#kept + 1)))
    for _, group in ipairs(draw(count)) do
      drawn[#drawn + 1] = group
      if rl.has_variance(group) then kept[#kept + 1] = group end
    end
    if #kept >= o.groups then return { unpack(kept, 1, o.groups) }, drawn end
  end
  local message =
    "dynamic sampling ran dry: after %d rounds, %d of %d groups have rewards that differ (%d wanted)"
  progress.say(message:format(o.max_rounds, #kept, #drawn, o.groups))
  return #kept > 0 and kept or { drawn[1] }, drawn
end

---The last number in `text`, which may be written like -1,234.5. The dash in "3-2" is no sign.
---@param text string
---@return number?
local function last_number(text)
  local last
  text = text:gsub("%f[%D],(%d%d%d)%f[%D]", "%1"):gsub("([%w)])%-", "%1 ")
  for number in text:gmatch("%-?%d*%.?%d+") do
    last = number
  end
  return tonumber(last)
end

---The words of `text` in lower case, each after one space, without a final full stop.
---@param text string
---@param keep_punctuation boolean
---@return string
local function words_of(text, keep_punctuation)
  return ((" " .. text:lower()):gsub(keep_punctuation and "%s+" or "[%s%p]+", " "):gsub("%.? ?$", ""))
end

---Whether a completion gives the answer: as its last number if the answer is one, or else as its last words.
---@param completion string
---@param answer string
---@return boolean
function rl.gives_answer(completion, answer)
  if answer:find("^%s*%-?[%d,]*%.?%d+%s*$") then return last_number(completion) == last_number(answer) end
  local has_punctuation = words_of(answer, true):find("%p") ~= nil -- as in "C++" or "1/2", where it matters
  local wanted = words_of(answer, has_punctuation)
  return wanted ~= "" and words_of(completion, has_punctuation):sub(-#wanted) == wanted
end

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
function rl.player(policy, tokenizer, buttons)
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

return rl

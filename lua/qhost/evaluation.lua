-- q.evaluate: how well a policy answers questions, greedily and in several tries.
local fail = require "qhost.fail"
local loss = require "qhost.loss"
local options = require "qhost.options"

local evaluation = {}

---@class qhost.EvaluateOptions
---@field samples? integer tries at each question, besides the greedy one; by default none
---@field max_tokens? integer
---@field temperature? number of the tries
---@field top_p? number
---@field seed? integer the same at each evaluation, so that it leaves training's draws alone

local OPTIONS = {
  samples = { type = "integer", min = 0, default = 0 },
  max_tokens = { type = "integer", min = 1 },
  temperature = { type = "number", min = 0 },
  top_p = { type = "number", min = 0, max = 1 },
  seed = { type = "integer", default = 0 },
}
local MAX_TOKENS_A_CALL = 2 ^ 24 -- which bounds the host's memory

---Where the reward is 0 or 1, `greedy` is the accuracy. pass@k is the mean of each question's best reward.
---@class qhost.Evaluation
---@field greedy number the mean reward of the greedy completions
---@field completion_tokens number their mean length
---@field truncation_rate number the share of them that reached max_tokens
---@field reward_mean? number of the tries
---@field [string] number pass@k

---A completion that has been scored, without its tokens.
---@alias qhost.Scored { text: string, reward: number, reward_terms: table, finish: string, length: integer }

---@param sampler qhost.Policy|qhost.Model|qhost.Agent
---@param questions { tokens: integer[] }[]
---@param reward qhost.Reward
---@param sampling qhost.SampleOptions
---@return qhost.Scored[][] answers to each question
local function answer(sampler, questions, reward, sampling)
  local answers, at_once = {}, math.ceil(MAX_TOKENS_A_CALL / (sampling.n * (sampling.max_tokens or 1)))
  while #answers < #questions do
    local asked, prompts = {}, {}
    for i = 1, math.min(at_once, #questions - #answers) do
      asked[i] = questions[#answers + i]
      prompts[i] = asked[i].tokens
    end
    local groups = sampler.play and sampler:play(asked, sampling) or sampler:sample(prompts, sampling)
    for _, group in ipairs(reward:score(groups, asked)) do
      local kept = {}
      for j, s in ipairs(group) do
        local length = #loss.masked(s, 0)
        kept[j] = {
          text = s.text,
          reward = s.reward,
          reward_terms = s.reward_terms,
          finish = s.finish,
          length = length,
        }
      end
      answers[#answers + 1] = kept
    end
    sampling.seed = sampling.seed + 1
  end
  return answers
end

---@generic T
---@param list T[]
---@param value_of fun(item: T): number
---@return number
local function mean(list, value_of)
  local sum = 0
  for _, item in ipairs(list) do
    sum = sum + value_of(item)
  end
  return sum / #list
end

---@param tries qhost.Scored[]
---@return number
local function best_reward(tries)
  local best = -math.huge
  for _, try in ipairs(tries) do
    best = math.max(best, try.reward)
  end
  return best
end

---Answers each question greedily, and `samples` times at random.
---@param sampler qhost.Policy|qhost.Model|qhost.Agent
---@param questions { tokens: integer[] }[] from q.data.questions
---@param reward qhost.Reward
---@param opts? qhost.EvaluateOptions
---@return qhost.Evaluation
---@return qhost.Scored[][] greedy a list of one for each question
function evaluation.answer_all(sampler, questions, reward, opts)
  local o = options.check("q.evaluate", opts, OPTIONS)
  if #questions == 0 then fail "q.evaluate: there are no questions" end
  local greedy =
    answer(sampler, questions, reward, { n = 1, max_tokens = o.max_tokens, temperature = 0, seed = 0 })
  local result = {
    greedy = mean(greedy, best_reward),
    completion_tokens = mean(greedy, function(only) return only[1].length end),
    truncation_rate = mean(greedy, function(only) return only[1].finish == "length" and 1 or 0 end),
  }
  if o.samples > 0 then
    local sampling = {
      n = o.samples,
      max_tokens = o.max_tokens,
      temperature = o.temperature,
      top_p = o.top_p,
      seed = o.seed,
    }
    local tries = answer(sampler, questions, reward, sampling)
    result.reward_mean = mean(tries, function(each)
      return mean(each, function(try) return try.reward end)
    end)
    result["pass@" .. o.samples] = mean(tries, best_reward)
  end
  return result, greedy
end

---The rewards of greedy and of sampled completions of each question, and the completions' length.
---@param sampler qhost.Policy|qhost.Model|qhost.Agent
---@param questions { tokens: integer[] }[] from q.data.questions
---@param reward qhost.Reward
---@param opts? qhost.EvaluateOptions
---@return qhost.Evaluation
function evaluation.measure(sampler, questions, reward, opts)
  return (evaluation.answer_all(sampler, questions, reward, opts))
end

return evaluation

-- `qhost plan --rehearse drafts=`: what a round of drafts from the MTP layer costs, and the acceptance that repays it.
local clock = require("qhost.native.system").clock
local inference = require "qhost.model.inference"
local internals = require "qhost.model.internals"
local usage = require "qhost.usage"

local drafts = {}

drafts.MOST = 5
local FEW_TOKENS, MANY_TOKENS = 9, 25

---@class qhost.DraftRound
---@field drafts integer
---@field seconds number measured
---@field plain_steps number what it costs
---@field experts_hit number of this rank's, in a layer
---@field break_even? number the acceptance rate at which drafting pays; nil if it never does

---@param text string|number such as "1,3,5"
---@return integer[]
function drafts.parse(text)
  local counts = {}
  for item in tostring(text):gmatch "[^,%s]+" do
    local count = tonumber(item:match "^%d$" or "0") --[[@as integer]]
    if count < 1 or count > drafts.MOST then
      usage.fail("drafts= takes numbers from 1 to %d, got '%s'", drafts.MOST, item)
    end
    counts[#counts + 1] = count
  end
  return counts
end

---A round gives 1 + a + a^2 + ... tokens, with a term for each draft.
---@param count integer
---@param plain_steps number
---@return number?
local function break_even(count, plain_steps)
  for percent = 0, 100 do
    local tokens = 0
    for power = 0, count do
      tokens = tokens + (percent / 100) ^ power
    end
    if tokens >= plain_steps then return percent / 100 end
  end
end

---@param policy qhost.Policy
---@param prompts integer[][]
---@param w qhost.Timing of plain decoding
---@param count integer
---@param experts_hit number by the routes of a round
---@return qhost.DraftRound
function drafts.time(policy, prompts, w, count, experts_hit)
  local engine = internals.sampler(policy).engine
  ---@param max_tokens integer
  ---@return number seconds
  ---@return integer steps
  local function sample(max_tokens)
    local o = inference.engine_options(
      policy.model,
      { n = w.samples, max_tokens = max_tokens, ignore_eos = true, speculate = "mtp", seed = 1 }
    )
    o.most_drafts = count
    local began, steps = clock(), engine.handle:counts().steps
    local request = engine:submit(internals.adapter_handle(policy), prompts, o)
    while request.unfinished > 0 do
      engine:advance(1)
    end
    return clock() - began, engine.handle:counts().steps - steps
  end
  sample(MANY_TOKENS) -- these two fill the cache, and capture every shape
  sample(FEW_TOKENS)
  local few_seconds, few_steps = sample(FEW_TOKENS)
  local many_seconds, many_steps = sample(MANY_TOKENS)
  local seconds = (many_seconds - few_seconds) / math.max(many_steps - few_steps, 1)
  local plain_steps = seconds / w.seconds
  return {
    drafts = count,
    seconds = seconds,
    plain_steps = plain_steps,
    experts_hit = experts_hit,
    break_even = break_even(count, plain_steps),
  }
end

---@param timings qhost.Timing[]
function drafts.print(timings)
  for _, w in ipairs(timings) do
    for _, round in ipairs(w.draft_rounds or {}) do
      local verdict = round.break_even and ("pays from an acceptance of %.2f"):format(round.break_even)
      print(
        ("  decode %s, drafts=%d: %.1f experts hit, and %.2f ms a round, or %.2f plain steps; %s"):format(
          w.shape,
          round.drafts,
          round.experts_hit,
          1000 * round.seconds,
          round.plain_steps,
          verdict or "never pays"
        )
      )
    end
  end
end

return drafts

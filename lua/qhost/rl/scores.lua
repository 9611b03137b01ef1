-- Log-probs that a loss compares with: the policy's own before its update, a reference's, and those of a pair.
local array = require "qhost.native.array"
local fail = require "qhost.fail"
local loss = require "qhost.loss"
local tables = require "qhost.tables"
local vocabulary = require "qhost.model.vocabulary"

local scores = {}

---A model, a policy or a snapshot.
---@alias qhost.CanScore { model?: qhost.Model, score: fun(self: any, batch: qhost.Sequence[]): qhost.Score[] }

---@param caller string
---@param scorer qhost.CanScore
---@param batch qhost.Sequence[]
---@return qhost.Score[]
local function score(caller, scorer, batch)
  if type(scorer) ~= "table" or type(scorer.score) ~= "function" then
    fail("q.rl.%s: expected a model, a policy or a snapshot, and then the sequences", caller)
  end
  local model = scorer.model or scorer ---@cast model qhost.Model
  if model.vocab_size then vocabulary.check("q.rl." .. caller, model, batch) end
  return scorer:score(batch)
end

---@param sequence qhost.Sequence
---@param logp number[]
---@param ref_logp number[]
---@return qhost.Array differences at the masked tokens
local function log_ratios(sequence, logp, ref_logp)
  return array.apply("sub", loss.masked(sequence, logp), loss.masked(sequence, ref_logp))
end

---Gives each sequence `old_logp`: the trainer's log-probs now, which another sampler's may differ from.
---@param policy qhost.CanScore
---@param batch qhost.Sequence[]
function scores.add_old_logp(policy, batch)
  for index, scored in ipairs(score("add_old_logp", policy, batch)) do
    batch[index].old_logp = scored.logp
  end
end

---Gives each sampled sequence `ref_logp`, and each attempt `kl`: the sum of k1 over its tokens.
---@param reference qhost.CanScore
---@param attempts table[] sequences or episodes
---@return { kl: number } stats the mean of k3 over the tokens
function scores.add_reference(reference, attempts)
  local batch, owners, k3, tokens = {}, {}, 0, 0
  for index, attempt in ipairs(attempts) do
    attempt.kl = 0
    for _, sequence in ipairs(attempt.turns or { attempt }) do
      if not sequence.sample_logp then fail("q.rl.add_reference: attempt %d has no sample_logp", index) end
      batch[#batch + 1], owners[#batch + 1] = sequence, attempt
    end
  end
  for index, scored in ipairs(score("add_reference", reference, batch)) do
    local sequence, owner = batch[index], owners[index]
    sequence.ref_logp = scored.logp
    local d = log_ratios(sequence, scored.logp, sequence.sample_logp)
    owner.kl, tokens = owner.kl - array.sum(d), tokens + #d
    k3 = k3 + array.sum(array.apply("sub", array.apply("exp", d, 0), array.apply("add", d, 1)))
  end
  return { kl = k3 / math.max(tokens, 1) }
end

---A batch for q.rl.margin. A pair may fall into two micro-batches, so its margin is measured here, beforehand.
---@param policy qhost.CanScore
---@param reference qhost.CanScore
---@param preferences { chosen: qhost.Sequence, rejected: qhost.Sequence }[]
---@return qhost.Sequence[] batch, { margin: number, accuracy: number } stats
function scores.pair_up(policy, reference, preferences)
  local batch, stats = {}, { margin = 0, accuracy = 0 }
  for index, pair in ipairs(preferences) do
    if type(pair) ~= "table" or type(pair.chosen) ~= "table" or type(pair.rejected) ~= "table" then
      fail("q.rl.pair_up: pair %d needs the sequences `chosen` and `rejected`", index)
    end
    -- These are copies, since one sequence may be in several pairs.
    batch[2 * index - 1] = tables.merge(pair.chosen, { side = 1 })
    batch[2 * index] = tables.merge(pair.rejected, { side = -1 })
  end
  local own, referred = score("pair_up", policy, batch), score("pair_up", reference, batch)
  for i = 1, #batch, 2 do
    local margin = array.sum(log_ratios(batch[i], own[i].logp, referred[i].logp))
      - array.sum(log_ratios(batch[i + 1], own[i + 1].logp, referred[i + 1].logp))
    batch[i].margin, batch[i + 1].margin = margin, margin
    stats.margin = stats.margin + margin / #preferences
    stats.accuracy = stats.accuracy + (margin > 0 and 1 or margin == 0 and 0.5 or 0) / #preferences
  end
  return batch, stats
end

---For each sequence, its pair's margin: how much more than the reference the policy prefers the chosen one.
---A sequence sees only its own log-probs, with twice their gradient. So the :mean() of any function of this has the
---value and the gradient of that function's mean over the pairs.
---@param t qhost.LossInput
---@return qhost.Vector
function scores.margin(t)
  local own = t.logp:sequence_sum()
  return t.margin + 2 * t.side * (own - own:detach())
end

return scores

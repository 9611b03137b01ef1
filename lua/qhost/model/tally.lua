-- The statistics that policy:backward returns, added up over its micro-batches.
local json = require "qhost.json"
local loss = require "qhost.loss"

local tally = {}

---The last four are for a batch that has `sample_logp`.
---@class qhost.BackwardStats
---@field loss number
---@field terms table<string, number>
---@field tokens integer that are masked
---@field sequences integer
---@field entropy? number the mean over those tokens
---@field logp_gap? number the mean of |sample_logp - logp|
---@field clip_fraction? number
---@field gradient_shares? table<string, number> each term's norm at the logits, over the sum of those norms
---@field regularizer_share? number that of the terms which read neither `advantage` nor `reward`, if any does

---@class qhost.Tally
---@field package totals qhost.Totals
---@field package terms table<string, number>
---@field package entropy number
---@field package gap number
---@field package gap_tokens integer
---@field package clipped integer
---@field package squares table<string, number> of each term's gradient at the logits
---@field package rewarded table<string, true>
local Tally = {}
Tally.__index = Tally

---Whether the batch came from a sampler. Only then is the extra pass over the logits worth its time.
---@param batch any[]
---@return boolean
function tally.is_sampled(batch) return type(batch[1]) == "table" and batch[1].sample_logp ~= nil end

---@param totals qhost.Totals
---@return qhost.Tally
function tally.new(totals)
  local self = { totals = totals, terms = {}, squares = {}, rewarded = {} }
  self.entropy, self.gap, self.gap_tokens, self.clipped = 0, 0, 0, 0
  return setmetatable(self, Tally)
end

---@param sequences qhost.Sequence[]
---@param terms table<string, number>
---@param logp number[]
---@param entropy number[]
function Tally:add(sequences, terms, logp, entropy)
  for name, value in pairs(terms) do
    self.terms[name] = (self.terms[name] or 0) + value
  end
  local at = 0
  for _, sequence in ipairs(sequences) do
    local sampled = type(sequence.sample_logp) == "table" and sequence.sample_logp or {}
    for _, i in ipairs(loss.masked_positions(sequence)) do
      at = at + 1
      self.entropy = self.entropy + entropy[at]
      if type(sampled[i]) == "number" then
        self.gap, self.gap_tokens = self.gap + math.abs(sampled[i] - logp[at]), self.gap_tokens + 1
      end
    end
  end
end

---A term's gradient at a token's logits is a u + b v, where u and v are the slopes of logp and of entropy.
---@param insight qhost.LossInsight
---@param products number[] u.u, u.v and v.v of each token
function Tally:add_insight(insight, products)
  for name, term in pairs(insight.terms) do
    local d_logp, d_entropy, sum = term.d_logp or {}, term.d_entropy or {}, 0
    for token = 1, #products / 3 do
      local a, b, at = d_logp[token] or 0, d_entropy[token] or 0, 3 * token
      sum = sum + a * a * products[at - 2] + 2 * a * b * products[at - 1] + b * b * products[at]
    end
    self.squares[name] = (self.squares[name] or 0) + math.max(sum, 0)
    if term.rewarded or name == "policy" then self.rewarded[name] = true end
  end
  for _ in pairs(insight.clipped) do
    self.clipped = self.clipped + 1
  end
end

---@param self qhost.Tally
---@param stats qhost.BackwardStats
local function add_shares(self, stats)
  local names, shares, total, regularizers = json.keys(self.squares), {}, 0, 0
  for _, name in ipairs(names) do
    total = total + math.sqrt(self.squares[name])
  end
  for _, name in ipairs(names) do
    shares[name] = total > 0 and math.sqrt(self.squares[name]) / total or 0
    if not self.rewarded[name] then regularizers = regularizers + shares[name] end
  end
  stats.gradient_shares, stats.regularizer_share = shares, next(self.rewarded) and regularizers
end

---@return qhost.BackwardStats
function Tally:stats()
  local tokens = self.totals.tokens
  local stats =
    { loss = 0, terms = json.object(self.terms), tokens = tokens, sequences = self.totals.sequences }
  for _, name in ipairs(json.keys(self.terms)) do
    stats.loss = stats.loss + self.terms[name]
  end
  stats.entropy = tokens > 0 and self.entropy / tokens or nil
  stats.logp_gap = self.gap_tokens > 0 and self.gap / self.gap_tokens or nil
  if next(self.squares) then
    stats.clip_fraction = self.clipped / tokens
    add_shares(self, stats)
  end
  return stats
end

return tally

-- The statistics that policy:backward returns, added up over its micro-batches.
local array = require "qhost.native.array"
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
---@field package is_sampled? boolean some sequence has `sample_logp`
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
  for _, sequence in ipairs(totals.batch) do
    self.is_sampled = self.is_sampled or type(sequence.sample_logp) == "table"
  end
  return setmetatable(self, Tally)
end

---@param sequences qhost.Sequence[]
---@param terms table<string, number>
---@param logp qhost.Array
---@param entropy qhost.Array
function Tally:add(sequences, terms, logp, entropy)
  for name, value in pairs(terms) do
    self.terms[name] = (self.terms[name] or 0) + value
  end
  self.entropy = self.entropy + array.sum(entropy)
  if not self.is_sampled then return end
  local sampled = loss.token_field(self.totals, sequences, "sample_logp")
  local gap, tokens = array.distance(sampled, logp)
  self.gap, self.gap_tokens = self.gap + gap, self.gap_tokens + tokens
  array.recycle(sampled)
end

---A term's gradient at a token's logits is a u + b v, where u and v are the gradients of logp and of entropy.
---@param diagnostics qhost.LossDiagnostics
---@param products qhost.Array[] u.u, u.v and v.v
function Tally:add_diagnostics(diagnostics, products)
  for name, term in pairs(diagnostics.terms) do
    local a, b = term.d_logp, term.d_entropy
    local sum = (a and array.sum(a, a, products[1]) or 0)
      + (a and b and 2 * array.sum(a, b, products[2]) or 0)
      + (b and array.sum(b, b, products[3]) or 0)
    self.squares[name] = (self.squares[name] or 0) + math.max(sum, 0)
    if term.rewarded or name == "policy" then self.rewarded[name] = true end
  end
  if diagnostics.clipped then self.clipped = self.clipped + array.sum(diagnostics.clipped) end
  for _, used in ipairs { products[1], products[2], products[3], diagnostics.clipped } do
    array.recycle(used)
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

-- What a step's samples show: how varied and how long they are, and how many were cut short.
local array = require "qhost.native.array"
local is_finite = require "qhost.is_finite"
local loss = require "qhost.loss"

local samples = {}

local FLOAT_BYTES = 4

---The tokens that the policy wrote, as a key; nil for an attempt that has none.
---@param attempt qhost.Rollout
---@return string?
local function completion_of(attempt)
  local written = {}
  for _, sequence in ipairs(attempt.turns or { attempt }) do
    if not sequence.tokens then return nil end
    written[#written + 1] = loss.masked(sequence, sequence.tokens)
  end
  return array.floats(array.concat(written))
end

---A turn of buttons has a fixed length, so its reaching that is no truncation.
---@param attempt qhost.Rollout
---@return boolean
local function is_truncated(attempt)
  for _, turn in ipairs(attempt.turns or {}) do
    if turn.finish == "length" and not turn.allowed then return true end
  end
  return attempt.finish == "length"
end

---@param list qhost.Group[]
---@return { distinct_completions?: number, truncation_rate?: number, completion_tokens?: number }
function samples.measure(list)
  local distinct, truncated, attempts, tokens = 0, 0, 0, 0
  for _, group in ipairs(list) do
    local seen = {}
    for _, attempt in ipairs(group) do
      local completion = completion_of(attempt)
      if not completion then return {} end
      distinct, seen[completion] = distinct + (seen[completion] and 0 or 1), true
      truncated, attempts = truncated + (is_truncated(attempt) and 1 or 0), attempts + 1
      tokens = tokens + #completion / FLOAT_BYTES
    end
  end
  if attempts == 0 then return {} end
  return {
    distinct_completions = distinct / #list,
    truncation_rate = truncated / attempts,
    completion_tokens = tokens / attempts,
  }
end

---For a recipe that logs no groups: its batch, grouped by prompt.
---@param batch qhost.Sequence[]
---@return qhost.Group[]? groups nil unless every sequence has a reward, and some share a prompt
function samples.regroup(batch)
  local list, by_prompt = {}, {}
  for _, sequence in ipairs(batch) do
    if not is_finite(sequence.reward) then return nil end
    local prompt = table.concat(sequence.tokens, " ", 1, (loss.masked_positions(sequence)[1] or 1) - 1)
    if not by_prompt[prompt] then
      by_prompt[prompt] = {}
      list[#list + 1] = by_prompt[prompt]
    end
    table.insert(by_prompt[prompt], sequence)
  end
  return #list < #batch and list or nil
end

return samples

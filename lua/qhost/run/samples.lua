-- A callback that keeps a few of the policy's completions in samples.jsonl, ever more seldom as the run grows.
local dispensable = require "qhost.run.dispensable"
local files = require "qhost.files"
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local log = require "qhost.log"
local loss = require "qhost.loss"
local references = require("qhost.rl.groups").references
local regroup = require("qhost.run.monitor.samples").regroup
local tables = require "qhost.tables"
local truncate = require("qhost.text").truncate

local STEPS_A_DOUBLING, MAX_COMPLETIONS, MAX_BYTES, MAX_TRANSCRIPT_BYTES = 16, 4, 2000, 16000
local OPENING = '{"attempts":' -- of each line, since keys are sorted

---@param step integer
---@return boolean
local function is_due(step)
  local _, doublings = math.frexp(step / STEPS_A_DOUBLING)
  return step % 2 ^ math.max(doublings - 1, 0) == 0
end

---Keeps both ends, where the question and the answer are.
---@param text string
---@param limit? integer
---@return string
local function shortened(text, limit)
  limit = limit or MAX_BYTES
  if #text <= limit then return text end
  local head = truncate(text, limit / 2)
  local tail = text:sub(-limit / 2):gsub("^[\128-\191]+", "")
  return ("%s\n[%d bytes left out]\n%s"):format(head, #text - #head - #tail, tail)
end

---@param tokenizer qhost.Tokenizer?
---@param sequence table
---@param part "prompt"|"completion"
---@return string
local function decoded(tokenizer, sequence, part)
  if not sequence.tokens then return "" end
  local tokens, first = sequence.tokens, loss.masked_positions(sequence)[1] or #sequence.tokens + 1
  local ids = part == "prompt" and tables.slice(tokens, 1, first - 1) or tables.slice(tokens, first)
  return tokenizer and tokenizer:decode(ids) or table.concat(ids, " ")
end

---@param tokenizer qhost.Tokenizer?
---@param attempt qhost.Rollout
---@return string
local function completion_of(tokenizer, attempt)
  if type(attempt.transcript) == "string" then return attempt.transcript end
  if type(attempt.text) == "string" then return attempt.text end
  local turns, written = attempt.turns or { attempt }, {}
  for i, each in ipairs(attempt.frames or turns) do
    written[i] = attempt.frames and tostring(each.action) or decoded(tokenizer, each, "completion")
  end
  return table.concat(written, turns[1] and turns[1].allowed and " " or "\n")
end

---The group's different completions, from its best to its worst.
---@param tokenizer qhost.Tokenizer?
---@param group qhost.Group
---@return table
local function describe(tokenizer, group)
  local distinct, by_content = {}, {}
  for _, attempt in ipairs(group) do
    local text = completion_of(tokenizer, attempt)
    local content = attempt.reward .. " " .. text
    if not by_content[content] then
      by_content[content] = {
        text = shortened(text, attempt.transcript and MAX_TRANSCRIPT_BYTES),
        reward = attempt.reward,
        terms = attempt.reward_terms,
        finish = attempt.finish,
        count = 0,
      }
      distinct[#distinct + 1] = by_content[content]
    end
    by_content[content].count = by_content[content].count + 1
  end
  table.sort(
    distinct,
    function(a, b) return a.reward > b.reward or a.reward == b.reward and a.text < b.text end
  )
  local chosen, count = {}, math.min(#distinct, MAX_COMPLETIONS)
  for i = 1, count do
    chosen[i] = distinct[1 + math.floor((i - 1) * (#distinct - 1) / math.max(count - 1, 1))]
  end
  local first = group[1]
  local prompt = first.frames and first.frames[1] and tostring(first.frames[1].text)
    or decoded(tokenizer, first.turns and first.turns[1] or first, "prompt")
  return {
    prompt = shortened(prompt),
    reference = references[first] and shortened(references[first]),
    completions = chosen,
    attempts = #group,
    distinct = #distinct,
  }
end

---A recipe may have a file of this name of its own, which is then left alone.
---@param path string
local function refuse(path) error(path .. " has lines that qhost didn't write", 0) end

---Drops the steps that came after the checkpoint, and a torn line.
---@param path string
---@param last_step integer
---@return integer bytes that are left
local function rewind(path, last_step)
  local text, kept = files.exists(path) and files.read(path) or "", {}
  for line in text:gmatch "[^\n]+\n?" do
    if line:sub(1, #OPENING) ~= OPENING:sub(1, #line) then refuse(path) end
    local step = tonumber(line:match '"step":(%d+)}\n$')
    if step and step <= last_step then kept[#kept + 1] = line end
  end
  local left = table.concat(kept)
  if left ~= text then files.write(path, left) end
  return #left
end

return dispensable("its samples", function(context)
  local path, policy = context.folder .. "/samples.jsonl", context.policy
  local size, groups, last_step = rewind(path, context.resumed_after), nil, nil
  return {
    between_steps = function(_, last)
      groups, last_step = nil, last
    end,
    sampled = function(list) groups = list end,
    step_recorded = function(metrics)
      if not (is_due(metrics.step) or metrics.step == last_step) then return end
      local regrouped = not groups
        and metrics.gradient_shares
        and regroup(internals.sampled_batch(policy) or {})
      local group = (groups or regrouped or {})[1]
      if not (group and group[1]) then return end
      local entry = describe(policy.model and policy.model.tokenizer, group)
      if entry.distinct == 1 and entry.prompt == "" and entry.completions[1].text == "" then return end
      entry.step = metrics.step
      if (files.size(path) or 0) ~= size then refuse(path) end
      local line = json.encode(entry) .. "\n"
      log.write(path, "ab", line)
      size = size + #line
    end,
  }
end)

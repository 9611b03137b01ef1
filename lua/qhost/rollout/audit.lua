-- Checks that each server samples this policy, by comparing its log-probs with the trainer's. That must happen
-- before the next update, after which a gap could also come from the samples being stale.
local fail = require "qhost.fail"
local inference = require "qhost.model.inference"
local tables = require "qhost.tables"

local audit = {}

local TOKENS, FEWEST, MOST = 256, 2, 32 -- a spot check takes about this many tokens, in this many completions
local STEADY_TOKENS = 16 -- fewer are too noisy for a mean, so their gaps are averaged over this many

---@class qhost.rollout.Audit
---@field package pending table<qhost.rollout.Server, qhost.rollout.Task[]> sampled from the current weights
---@field count integer of those
---@field package pending_tokens table<qhost.rollout.Server, integer> their tokens
---@field package policy qhost.Policy
---@field package max_gap number
---@field package gap number
---@field package tokens integer
local Audit = {}
Audit.__index = Audit

---@param policy qhost.Policy
---@param max_gap number
---@return qhost.rollout.Audit
function audit.new(policy, max_gap)
  return setmetatable(
    { policy = policy, max_gap = max_gap, pending = {}, pending_tokens = {}, count = 0, gap = 0, tokens = 0 },
    Audit
  )
end

---@param policy qhost.Policy
---@param tasks qhost.rollout.Task[]
---@return number[][] logp the trainer's, of each completion
function audit.score(policy, tasks)
  local batch, scored = {}, {}
  for i, task in ipairs(tasks) do
    batch[i] = inference.join(task.prompt, task.completion)
    batch[i].temperature, batch[i].allowed = task.options.temperature, task.options.allowed
  end
  for i, score in ipairs(policy:score(batch)) do
    scored[i] = tables.slice(score.logp, #tasks[i].prompt + 1)
  end
  return scored
end

---@param task qhost.rollout.Task
function Audit:add(task)
  self.pending[task.server] = self.pending[task.server] or {}
  table.insert(self.pending[task.server], task)
  self.count, self.pending_tokens[task.server] =
    self.count + 1, (self.pending_tokens[task.server] or 0) + #task.completion.tokens
end

---@param server qhost.rollout.Server
---@return boolean
function Audit:has_enough(server) return (self.pending_tokens[server] or 0) >= TOKENS end

---@param self qhost.rollout.Audit
---@param tasks qhost.rollout.Task[]
---@return number gap the sum over their tokens
---@return integer tokens
local function measure(self, tasks)
  local gap, tokens = 0, 0
  for i, logp in ipairs(audit.score(self.policy, tasks)) do
    for at, sampled in ipairs(tasks[i].completion.logp) do
      gap, tokens = gap + math.abs(sampled - logp[at]), tokens + 1
    end
  end
  return gap, tokens
end

---@param tasks qhost.rollout.Task[]
---@return qhost.rollout.Task[] some evenly spaced
local function spot_check(tasks)
  local tokens, some = 0, {}
  for _, task in ipairs(tasks) do
    tokens = tokens + #task.completion.tokens
  end
  local count = math.min(math.max(math.ceil(TOKENS * #tasks / tokens), FEWEST), MOST, #tasks)
  for i = 1, count do
    some[i] = tasks[math.ceil(i * #tasks / count)]
  end
  return some
end

---Forgets what is pending, which it returns.
---@return table<qhost.rollout.Server, qhost.rollout.Task[]>
function Audit:clear()
  local pending = self.pending
  self.pending, self.pending_tokens, self.count = {}, {}, 0
  return pending
end

---Raises an error if a server's pending completions are too far from the trainer's log-probs.
function Audit:check()
  local function is_over(gap, tokens) return gap > self.max_gap * math.max(tokens, STEADY_TOKENS) end
  for server, tasks in pairs(self:clear()) do
    local gap, tokens = measure(self, spot_check(tasks))
    if is_over(gap, tokens) then
      gap, tokens = measure(self, tasks)
    end
    if is_over(gap, tokens) then
      local message = "rollout: the server %s isn't sampling this policy: its log-probs differ from the "
        .. "trainer's by %.3g a token, over %d tokens, and rollout_max_gap is %g. Check that it serves the same "
        .. "model, quantized the same way, and applies every module of the adapter"
      fail(message, server.url, gap / tokens, tokens, self.max_gap)
    end
    self.gap, self.tokens = self.gap + gap, self.tokens + tokens
  end
end

---@return number? gap the mean over the tokens that were checked since the last call
function Audit:take_gap()
  local gap = self.tokens > 0 and self.gap / self.tokens or nil
  self.gap, self.tokens = 0, 0
  return gap
end

return audit

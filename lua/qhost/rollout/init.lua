-- A policy's remote rollouts: policy:sample, answered by servers that are kept up to date with its adapter.
local apis = require "qhost.rollout.apis"
local audit = require "qhost.rollout.audit"
local common_settings = require "qhost.common_settings"
local completion = require "qhost.rollout.completion"
local declare = require "qhost.model.declare"
local fail = require "qhost.fail"
local fleet = require "qhost.rollout.fleet"
local inference = require "qhost.model.inference"
local internals = require "qhost.model.internals"
local native_routes = require "qhost.native.routes"
local portable = require "qhost.rollout.portable"
local progress = require "qhost.progress"
local request = require "qhost.rollout.request"
local save_reshaped = require("qhost.model.policy").save_reshaped
local usage = require "qhost.usage"
local versions = require "qhost.rollout.versions"

local rollout = {}

local MAX_UNAUDITED = 4096 -- completions
local PLAIN_SAMPLE_TOKENS = 32

---@class qhost.Rollouts
---@field policy qhost.Policy
---@field fleet qhost.rollout.Fleet
---@field versions qhost.rollout.Versions
---@field audit qhost.rollout.Audit
---@field jobs table<qhost.rollout.Job, true> batches that are being drawn ahead
---@field running? qhost.rollout.Job the one whose code is running now
---@field is_pausing? boolean no job should start in this step
---@field staleness? integer of this step's batch, if a job drew it
---@field package facts qhost.ModelFacts
---@field package audited? qhost.rollout.Version the latest that has had a check
---@field package plainly_sampled? qhost.rollout.Version the latest for which `rescore` gave the audit plain samples
local Rollouts = {}
Rollouts.__index = Rollouts

---Closing is explicit, since a finalizer can't safely do it: there, Debian 12's LuaJIT may spin in a `pairs` loop.
---@type table<qhost.Rollouts, true>
local open = {}

---@param text string
---@return string[]
local function parse_urls(text)
  local urls, seen = {}, {}
  for _, item in ipairs(usage.split_at_commas(text)) do
    local url = item:gsub("/+$", ""):gsub("/v1$", "")
    if url:find "@" then
      usage.fail "rollout: an address can't hold a password; put the key in QHOST_API_KEY"
    end
    if not url:find "^https?://[^/%s%c?#][^%s%c?#]*$" then
      usage.fail("rollout: expected http://host:port[,...], got %q", item)
    end
    urls[#urls + 1], seen[url] = not seen[url] and url or nil, true
  end
  return urls
end

---@param task qhost.rollout.Task
---@return boolean
local function has_policy_logp(task)
  return task.server.api.gives_policy_logp(task.options, task.server.is_raw)
end

---@param name string
---@return string?
local function key_in(name) return os.getenv(name) ~= "" and os.getenv(name) or nil end

---Writes adapters in the portable form, unless every server is known to be qhost's.
---@param self qhost.Rollouts
local function choose_adapter_form(self)
  local has_others = false
  for _, one in ipairs(self.fleet.servers) do
    has_others = has_others or (one.api or apis[common_settings.get "rollout_api" or ""]) ~= apis.qhost
  end
  if not has_others then return end
  function self.versions.write(folder) save_reshaped(self.policy, folder, portable.shape) end
  if internals.numerics(self.policy.model).input_scale then
    progress.say(
      "warning: SGLang and vLLM run NVFP4 experts that have a LoRA with 16-bit activations, so with"
        .. " activations=nvfp4 they sample from another model than the one that trains"
    )
  end
end

---@param policy qhost.Policy
---@param urls string[]
---@return qhost.Rollouts
local function connect(policy, urls)
  local get, model = common_settings.get, policy.model
  local handle, declared = declare(model.folder, { family = model.family })
  if get "rollout_routes" and native_routes.size(handle) == 0 then
    usage.fail("rollout_routes=true needs a mixture of experts, and %s has none", model.name)
  end
  local self = setmetatable({ policy = policy, facts = internals.facts(model), jobs = {} }, Rollouts)
  self.audit = audit.new(policy, get "rollout_max_gap")
  self.versions = versions.new(policy, get "rollout_folder", function(name) self.fleet:retire(name) end)
  self.fleet = fleet.connect {
    urls = urls,
    kind = get "rollout_api",
    token = key_in "QHOST_API_KEY",
    admin_token = key_in "QHOST_ADMIN_API_KEY",
    timeout = get "rollout_timeout",
    retries = get "rollout_retries",
    max_in_flight = get "rollout_requests",
    id = self.versions.id,
    vocab_size = model.vocab_size,
    refusal = function(api)
      local misread = api.misread and api.misread[declared.config.model_type] or {}
      return portable.refusal(
        internals.model_handle(model):modules(),
        internals.adapter_shape(policy),
        misread
      )
    end,
    reply_bytes_per_token = 2048 + 12 * native_routes.size(handle),
    read = function(body, task, api) return completion.read(body, task, api, model, handle) end,
    on_completed = function(task)
      task.needs_score = not has_policy_logp(task)
      if not (task.needs_score or task.version.is_stale) then self.audit:add(task) end
    end,
  }
  open[self] = true
  choose_adapter_form(self)
  return self
end

---@param policy qhost.Policy
---@param given? string|false servers' addresses; by default those of rollout=
---@return qhost.Rollouts? rollouts nil if the policy samples in this process
function rollout.open(policy, given)
  if given == false then return nil end
  local text = given or common_settings.get "rollout"
  if text then return connect(policy, parse_urls(text)) end
  for key, value in pairs(common_settings.given) do
    if value and key:find "^rollout_" then usage.fail("%s=%s has no effect without rollout=", key, value) end
  end
  return nil
end

---Sends requests, and waits for their completions. A job waits by yielding to the trainer.
---@param self qhost.Rollouts
---@param requests qhost.rollout.Request[]
---@param version qhost.rollout.Version
local function complete(self, requests, version)
  for _, asked in ipairs(requests) do
    asked.version = version
  end
  local batch = self.fleet:submit(requests)
  if self.running then self.running:yield(batch) end
  self.fleet:wait(batch)
  if batch.failure then error("rollout: " .. batch.failure, 0) end
end

---Where a server's log-probs aren't the policy's, as after top_p in vLLM, the trainer computes them. The audit
---then gets a few plain samples, on which every server agrees with qhost.
---@param self qhost.Rollouts
---@param tasks qhost.rollout.Task[]
---@param version qhost.rollout.Version
local function rescore(self, tasks, version)
  local cause = ("the log-probs of %s aren't the policy's under these sampling options"):format(
    tasks[1].server.url
  )
  if tasks[1].server.is_raw then cause = cause .. " (see vLLM's --logprobs-mode processed_logprobs)" end
  if self.running then fail("rollout: %s, and rollout_async needs them", cause) end
  if not self.plainly_sampled then
    progress.sayf("rollout: %s, so the trainer scores those samples", cause)
  end
  for i, logp in ipairs(audit.score(self.policy, tasks)) do
    tasks[i].completion.logp = logp
  end
  if self.plainly_sampled == version then return end
  local prompts = {}
  for i = 1, #self.fleet.servers do
    prompts[i] = tasks[math.min(i, #tasks)].prompt
  end
  local o = { n = 1, max_tokens = PLAIN_SAMPLE_TOKENS, seed = tasks[1].seed, stream = 0, ignore_eos = true }
  complete(self, request.list(prompts, o, self.facts), version)
  self.plainly_sampled = version
end

---@param self qhost.Rollouts
---@param requests qhost.rollout.Request[]
---@param version qhost.rollout.Version
---@return qhost.Completion[]
local function sample_from(self, requests, version)
  complete(self, requests, version)
  ---@cast requests qhost.rollout.Task[]
  local unscored, completions = {}, {}
  for i, task in ipairs(requests) do
    completions[i], unscored[#unscored + 1] = task.completion, task.needs_score and task or nil
  end
  if #unscored > 0 then rescore(self, unscored, version) end
  if not self.running and (self.audited ~= version or self.audit.count > MAX_UNAUDITED) then
    self.audit:check()
    self.audited = version
  end
  return completions
end

---@param prompts integer[][]
---@param opts? qhost.SampleOptions
---@return qhost.Sequence[][]
function Rollouts:sample(prompts, opts)
  local job = self.running
  return inference.sample(
    self.policy.model,
    job and job.seeds or internals.sampler(self.policy),
    prompts,
    opts,
    function(o)
      o.wants_routes = common_settings.get "rollout_routes"
      local requests = request.list(prompts, o, self.facts)
      if job then return sample_from(self, requests, job.version) end
      local version = self.versions:acquire()
      local ok, result = pcall(sample_from, self, requests, version)
      self.versions:release(version)
      return ok and result or error(result, 0)
    end
  )
end

---Lets the jobs act on the replies that have come. The trainer calls it between micro-batches.
function Rollouts:advance()
  if self.running or not next(self.jobs) then return end
  self.fleet:poll()
  for job in pairs(self.jobs) do
    job:advance()
  end
end

---The last chance to check the samples of the current weights. It waits for a job's first few.
function Rollouts:before_update()
  for job in pairs(self.jobs) do
    if not job.version.is_stale then
      self.fleet:wait_for(
        function(one, line) return self.audit:has_enough(one) or not (next(line.sent) or line.held[1]) end
      )
    end
  end
  self.audit:check()
end

function Rollouts:after_update() self.versions:mark_stale() end

function Rollouts:cancel_jobs()
  for job in pairs(self.jobs) do
    job:cancel()
  end
end

---The weights are being replaced, so what was sampled from the old ones is of no use.
function Rollouts:drop_samples()
  self:cancel_jobs()
  self.audit:clear()
  self:after_update()
end

---Unloads the adapters from the servers, and removes their files.
function Rollouts:close()
  if not open[self] then return end
  open[self] = nil
  self:cancel_jobs()
  self.versions:close()
  self.fleet:close()
end

function rollout.close_all()
  for rollouts in pairs(open) do
    rollouts:close()
  end
end

return rollout

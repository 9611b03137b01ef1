-- A model with a LoRA adapter: the thing that trains.
local array = require "qhost.native.array"
local base_record = require "qhost.model.base_record"
local common_settings = require "qhost.common_settings"
local fail = require "qhost.fail"
local files = require "qhost.files"
local inference = require "qhost.model.inference"
local interrupt = require "qhost.native.interrupt"
local json = require "qhost.json"
local loss = require "qhost.loss"
local modules = require "qhost.model.modules"
local options = require "qhost.options"
local peft = require "qhost.model.peft"
local phases = require "qhost.phases"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local snapshot = require "qhost.model.snapshot"
local tally = require "qhost.model.tally"

---@module "qhost.native.adapter"
local adapter = ranks.mirror "qhost.native.adapter"

local policy = {}

policy.checksum = adapter.checksum
policy.CHECKSUMS = "tensors.sfv" -- the CRC-32 of each tensor file that save_state writes

---Connects a new policy to rollout servers, if it has any. They are a layer above, so qhost/init.lua sets it.
---@type (fun(policy: qhost.Policy, servers?: string|false): qhost.Rollouts?)?
policy.open_rollouts = nil

---@class qhost.Policy
---@field model qhost.Model
---@field rank integer
---@field _handle qhost.AdapterHandle
---@field package _shape qhost.AdapterShape
---@field _sampler qhost.Sampler
---@field _rollouts qhost.Rollouts? if it samples from servers
---@field package _shared_outer boolean
---@field package _adam_steps integer
---@field _sampled_batch qhost.Sequence[]? that of the last backward call, for the collapse monitor
---@field package _partial boolean? a backward call failed after adding some of its batch to the gradient
---@field _has_gradient boolean? backward has added to it since the last step
local Policy = {}
Policy.__index = Policy

---@class qhost.LoraOptions
---@field rank? integer
---@field alpha? number the update is scaled by alpha / rank; by default, by 1
---@field targets? string|string[]
---@field seed? integer
---@field from? string a PEFT folder
---@field shared_outer? boolean
---@field moments? "f32"|"bf16"
---@field offload? boolean when the KV cache is short of memory, AdamW's moments wait in host memory
---@field rollout? string|false servers to sample from; by default those of rollout=

local LORA_OPTIONS = {
  rank = { type = "integer", min = 1 },
  alpha = { type = "number", min = 0 },
  targets = { type = "string|table" },
  seed = { type = "integer", default = 0 },
  from = { type = "string" },
  shared_outer = { type = "boolean", default = false },
  moments = { type = "string", choices = { "f32", "bf16" }, default = "f32" },
  offload = { type = "boolean" },
  rollout = { type = "string|boolean" },
}

---@param model qhost.Model
---@param o table
---@return qhost.AdapterShape
---@return boolean shared_outer
local function choose_shape(model, o)
  if not o.from then
    local rank, targets = o.rank or 64, {}
    local alpha = o.alpha or rank
    for i, module in ipairs(modules.choose("targets", model._handle:modules(), o.targets or "mlp")) do
      targets[i] = { module = module, rank = rank, alpha = alpha, scale = alpha / rank }
    end
    return { rank = rank, alpha = alpha, use_rslora = false, targets = targets }, o.shared_outer
  end
  if o.rank or o.alpha or o.targets or o.shared_outer then
    fail "lora: 'from' brings its own rank, alpha, targets and experts' factors"
  end
  local shape = peft.read_config(o.from) --[[@as qhost.AdapterShape]]
  base_record.compare(o.from, model)
  local targets, shared_outer = adapter.survey(model._handle, o.from .. peft.TENSORS)
  shape.targets = targets
  return shape, shared_outer
end

---@param model qhost.Model
---@param opts? qhost.LoraOptions
---@return qhost.Policy
function policy.new(model, opts)
  local o = options.check("lora", opts, LORA_OPTIONS)
  if o.rollout == true then fail "lora: option 'rollout' must be servers' addresses or false" end
  if o.offload == nil then o.offload = common_settings.get "offload" end
  local shape, shared_outer = choose_shape(model, o)
  collectgarbage() -- the collector doesn't see the device memory behind a dropped policy
  local handle = adapter.create(
    model._handle,
    shape.targets,
    { shared_outer = shared_outer, bf16_moments = o.moments == "bf16", offload = o.offload }
  )
  if o.from then
    handle:read("masters", o.from .. peft.TENSORS)
  else
    handle:seed(o.seed)
  end
  local self = {
    model = model,
    rank = shape.rank,
    _handle = handle,
    _shape = shape,
    _shared_outer = shared_outer,
    _adam_steps = 0,
  }
  self._sampler = inference.sampler(model._handle, handle, o.seed)
  setmetatable(self, Policy)
  self._rollouts = policy.open_rollouts and policy.open_rollouts(self, o.rollout)
  return self
end

---@param self any
---@param method string
local function check_self(self, method) options.check_self(self, Policy, "policy", method) end

---Each token's log-prob and entropy, given those before it. Entry 1 is 0.
---@param batch qhost.Sequence[]
---@return qhost.Score[]
function Policy:score(batch)
  check_self(self, "score")
  return inference.score(self.model, self._handle, batch)
end

---Completes each prompt, a list of token ids. A sequence holds the prompt too, and masks only the completion.
---@param prompts integer[][]
---@param opts? qhost.SampleOptions
---@return qhost.Sequence[][] groups `n` sequences for each prompt
function Policy:sample(prompts, opts)
  check_self(self, "sample")
  if self._rollouts then return self._rollouts:sample(prompts, opts) end
  return inference.sample(self.model, self._sampler, prompts, opts)
end

---A frozen copy of the adapter as it is now, which can score and sample.
---@return qhost.Snapshot
function Policy:snapshot()
  check_self(self, "snapshot")
  return snapshot.new(self.model, self._handle, self._sampler.seed)
end

---Clears the gradient if a backward call failed partway, since half a batch must never reach the weights.
---@param self qhost.Policy
---@return string? remark
local function drop_partial_gradient(self)
  if not self._partial then return nil end
  self._handle:discard "gradient"
  self._partial, self._has_gradient = nil, nil
  return "an earlier backward failed partway through its batch, so the gradient was cleared"
end

local BACKWARD_OPTIONS = {
  micro_batch_tokens = { type = "integer", min = 1, default = 0 },
  recompute = { type = "boolean" },
}

---Adds the gradient of `loss_function` over the batch to the adapter's.
---@param batch qhost.Sequence[]
---@param loss_function qhost.Loss
---@param opts? { micro_batch_tokens?: integer, recompute?: boolean } by default, both follow the free memory
---@return qhost.BackwardStats
function Policy:backward(batch, loss_function, opts)
  check_self(self, "backward")
  inference.check_list("backward", batch, "sequences, such as { { tokens = { 1, 2 } } }")
  if type(loss_function) ~= "function" then fail "backward: the loss must be a function" end
  local o = options.check("backward", opts, BACKWARD_OPTIONS)
  local stop_timing = phases.start "backward"
  local plan = { training = true, row_limit = o.micro_batch_tokens, recompute = o.recompute }
  plan.gradient_products = tally.is_sampled(batch)
  local micro_batches = inference.micro_batches(self.model, self._handle, batch, plan)
  local remark = drop_partial_gradient(self)
  if remark then progress.say("backward: " .. remark) end

  local totals = loss.totals(batch)
  if #batch > 0 and totals.tokens == 0 then fail "backward: the batch has no masked token" end
  local sums = tally.new(totals)
  for members, logp, entropy, products in inference.each(micro_batches, "backward", #batch) do
    local sequences = {}
    for i, index in ipairs(members) do
      sequences[i] = batch[index]
    end
    local terms, d_logp, d_entropy, diagnostics =
      loss.evaluate(loss_function, sequences, logp, entropy, totals)
    self._partial, self._has_gradient = true, true
    micro_batches:backward(array.floats(d_logp), array.floats(d_entropy))
    sums:add(sequences, terms, logp, entropy)
    if products then sums:add_diagnostics(diagnostics, products) end
    if self._rollouts then self._rollouts:advance() end
  end
  self._partial, self._sampled_batch = nil, plan.gradient_products and batch or nil
  micro_batches:close()
  return stop_timing(sums:stats())
end

---@class qhost.StepOptions
---@field lr number
---@field optimizer? "adamw"|"sgd"
---@field max_grad_norm? number
---@field betas? number[]
---@field eps? number
---@field weight_decay? number

local STEP_OPTIONS = {
  lr = { type = "number", min = 0, required = true },
  optimizer = { type = "string", choices = { "adamw", "sgd" }, default = "adamw" },
  max_grad_norm = { type = "number", min = 0, default = 1 },
  betas = { type = "table", default = { 0.9, 0.999 } },
  eps = { type = "number", min = 0, default = 1e-8 },
  weight_decay = { type = "number", min = 0, default = 0 },
}

---Updates the adapter and clears its gradient.
---@param opts qhost.StepOptions
---@return { grad_norm: number, lr: number } stats the norm is from before clipping
function Policy:step(opts)
  check_self(self, "step")
  local o = options.check("step", opts, STEP_OPTIONS)
  if #o.betas ~= 2 then fail "step: option 'betas' must be a list of two numbers" end
  if o.max_grad_norm == 0 then fail "step: option 'max_grad_norm' must be above 0; math.huge turns it off" end
  local remark = drop_partial_gradient(self)
  if remark then error("step: " .. remark, 0) end
  o.beta1, o.beta2, o.adam_step = o.betas[1], o.betas[2], o.optimizer == "adamw" and self._adam_steps + 1 or 0
  if self._rollouts then self._rollouts:before_update() end
  self._has_gradient = nil
  interrupt.allow(600, true) -- a signal must wait, since half-updated weights can't be saved
  local stop_timing = phases.start "optimizer"
  local grad_norm = stop_timing(self._handle:step(o))
  if self._rollouts then self._rollouts:after_update() end
  self._adam_steps = math.max(self._adam_steps, o.adam_step)
  return { grad_norm = grad_norm, lr = o.lr }
end

---@param method string
---@param folder any
local function check_folder(method, folder)
  if type(folder) ~= "string" then fail("%s: expected a folder's path, got %s", method, type(folder)) end
end

---Writes a PEFT folder.
---@param folder string
---@param opts? { dtype?: "bf16"|"f32", layout?: "per_expert"|"fused" } transformers keeps its experts fused
function Policy:save(folder, opts)
  check_self(self, "save")
  check_folder("save", folder)
  local o = options.check("save", opts, {
    dtype = { type = "string", choices = { "bf16", "f32" }, default = "bf16" },
    layout = { type = "string", choices = { "per_expert", "fused" }, default = "per_expert" },
  })
  files.make_folder(folder)
  self._handle:write("masters", folder .. peft.TENSORS, o.dtype, o.layout == "fused")
  peft.write_config(folder, self.model, self._shape, o.layout == "fused")
end

---Writes a PEFT folder of the same adapter, in a shape that holds it.
---@param self qhost.Policy
---@param folder string
---@param reshape fun(all: qhost.Module[], shape: qhost.AdapterShape): qhost.AdapterShape
function policy.save_reshaped(self, folder, reshape)
  local shape = reshape(self.model._handle:modules(), self._shape)
  files.make_folder(folder)
  self._handle:write("masters", folder .. peft.TENSORS, "bf16", false, shape.targets)
  peft.write_config(folder, self.model, shape, false)
end

local STATE, STATE_VERSION, MOMENTS = "/policy.json", 1, { "adam_mean", "adam_variance" }

---@param folder string
---@param adam_steps integer
---@return table<qhost.Buffer, string>
local function state_paths(folder, adam_steps)
  local paths = { masters = folder .. peft.TENSORS }
  for _, moment in ipairs(adam_steps > 0 and MOMENTS or {}) do
    paths[moment] = ("%s/%s.safetensors"):format(folder, moment)
  end
  return paths
end

---Writes all that training needs to go on exactly: the masters as a PEFT folder, AdamW's moments and counters.
---@param folder string
function Policy:save_state(folder)
  check_self(self, "save_state")
  check_folder("save_state", folder)
  local save = policy.open_save(self, folder) --[[@as qhost.Save]]
  local saved, problem = pcall(function()
    save:start()
    save:finish()
  end)
  save:close()
  if not saved then error(problem, 0) end
end

---Writes the small files of save_state, and leaves the tensors to the caller.
---@param self table
---@param folder string
---@param in_background? boolean
---@return qhost.Save? save nil for a recipe's own kind of policy, or one with a save_state of its own
function policy.open_save(self, folder, in_background)
  if getmetatable(self) ~= Policy or (in_background and self.save_state ~= Policy.save_state) then
    return nil
  end
  ---@cast self qhost.Policy
  files.make_folder(folder)
  peft.write_config(folder, self.model, self._shape, false)
  local sampler = self._sampler
  json.write(folder .. STATE, {
    version = STATE_VERSION,
    adam_steps = self._adam_steps,
    seed = sampler.seed,
    sample_calls = sampler.calls,
    shared_outer = self._shared_outer,
  })
  local checksums = folder .. "/" .. policy.CHECKSUMS
  return self._handle:open_save(state_paths(folder, self._adam_steps), checksums, in_background)
end

---@param path string
---@return table<string, any>
local function read_counters(path)
  local state = json.read(path)
  if not json.is_object(state) or state.version ~= STATE_VERSION then
    fail("%s isn't in format %d, the one that this qhost reads", path, STATE_VERSION)
  end
  local count = { type = "integer", min = 0, required = true }
  return options.check(path, state, {
    version = count,
    adam_steps = count,
    sample_calls = count,
    shared_outer = { type = "boolean", default = false },
    seed = { type = "integer", required = true },
  })
end

---Goes back to what save_state wrote. Nothing changes unless all of it fits this policy.
---@param folder string
function Policy:load_state(folder)
  check_self(self, "load_state")
  check_folder("load_state", folder)
  local state, saved, own = read_counters(folder .. STATE), peft.read_config(folder), self._shape
  if saved.rank ~= own.rank or saved.alpha ~= own.alpha or saved.use_rslora ~= own.use_rslora then
    fail("%s holds rank %d and alpha %g, not %d and %g", folder, saved.rank, saved.alpha, own.rank, own.alpha)
  end
  if state.shared_outer ~= self._shared_outer then
    fail("%s holds an adapter with shared_outer = %s", folder, state.shared_outer)
  end
  local paths = state_paths(folder, state.adam_steps)
  for _, path in pairs(paths) do
    self._handle:check(path)
  end
  for _, buffer in ipairs { "gradient", unpack(MOMENTS) } do
    self._handle:discard(buffer)
  end
  if self._rollouts then self._rollouts:drop_samples() end
  for buffer, path in pairs(paths) do
    self._handle:read(buffer, path)
  end
  self._adam_steps, self._partial, self._has_gradient = state.adam_steps, nil, nil
  self._sampler.seed, self._sampler.calls = state.seed, state.sample_calls
end

---Frees the adapter's memory now, rather than when the policy is collected.
function Policy:close()
  check_self(self, "close")
  if self._rollouts then self._rollouts:close() end
  self._sampler.engine:close()
  self._handle:close()
end

return policy

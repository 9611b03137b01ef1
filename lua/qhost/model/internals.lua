-- What the layers above may ask of a model or a policy, beyond the API that recipes have.
--
-- q.run also takes a recipe's own stand-in for a policy, so what a run asks for may be nil.
local internals = {}

---@param model qhost.Model
---@return qhost.ModelHandle
function internals.model_handle(model) return model._handle end

---@param policy? qhost.Policy nil stands for the base
---@return qhost.AdapterHandle?
function internals.adapter_handle(policy) return policy and policy._handle end

---@param policy table
---@return qhost.AdapterShape
function internals.adapter_shape(policy) return policy._shape end

---@param model qhost.Model
---@return qhost.ModelFacts
function internals.facts(model) return model._handle:describe() end

---How the model was loaded, which its files don't tell.
---@param model qhost.Model
---@return { quantized_modules?: integer, quantize?: string, input_scale?: string }
function internals.numerics(model)
  local quantize = model._base_record and model._base_record.quantize
  return { quantized_modules = model._quantized, quantize = quantize, input_scale = model._input_scale }
end

---@param owner table a model, a policy or a snapshot
---@return qhost.Sampler
function internals.sampler(owner) return owner._sampler end

---@param policy table
---@return qhost.Rollouts? rollouts nil if it samples in this process
function internals.rollouts(policy) return policy._rollouts end

---@param policy table
---@return integer? version changes whenever the adapter's weights do
function internals.weights_version(policy) return policy._handle and policy._handle:version() end

---@param policy table
---@return boolean? has_gradient backward has added to it since the last step
function internals.has_gradient(policy) return policy._has_gradient end

---@param policy table
---@return qhost.Sequence[]? batch that of the last backward call, if it came from a sampler
function internals.sampled_batch(policy) return policy._sampled_batch end

return internals

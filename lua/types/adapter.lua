---@meta qhost.native.adapter
local adapter = {}

---@alias qhost.Buffer "masters"|"gradient"|"adam_mean"|"adam_variance"

---@class qhost.AdapterHandle
local Handle = {}

---@param seed integer
function Handle:seed(seed) end

---A frozen copy, which can only be given to a sampler or a scoring sweep, or closed.
---@return qhost.AdapterHandle
function Handle:snapshot() end

---Raises unless the safetensors file holds exactly this adapter's factors.
---@param path string
function Handle:check(path) end

---@param buffer qhost.Buffer
---@param path string
function Handle:read(buffer, path) end

---@param buffer qhost.Buffer
---@param path string
---@param dtype "f32"|"bf16"
function Handle:write(buffer, path, dtype) end

---Frees a buffer other than the masters. It comes back as zeros when it is next needed.
---@param buffer qhost.Buffer
function Handle:discard(buffer) end

---@param options table<string, number> lr, max_grad_norm, weight_decay, beta1, beta2, eps, and adam_step (0 for SGD)
---@return number grad_norm
function Handle:step(options) end

---@return integer version it changes whenever the masters do
function Handle:version() end

function Handle:close() end

---An adapter of zeros.
---@param model qhost.ModelHandle
---@param modules integer[]
---@param shape { rank: integer, scale: number, shared_outer: boolean, bf16_moments: boolean }
---@return qhost.AdapterHandle
function adapter.create(model, modules, shape) end

---The modules for which a PEFT safetensors file has factors.
---@param model qhost.ModelHandle
---@param path string
---@return integer[]
function adapter.find_targets(model, path) end

return adapter

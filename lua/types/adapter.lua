---@meta qhost.native.adapter
local adapter = {}

---@alias qhost.Buffer "masters"|"gradient"|"adam_mean"|"adam_variance"

---@class qhost.AdapterHandle
local Handle = {}

---@param seed integer
function Handle:seed(seed) end

---A frozen copy, which can only be given to a sampler or to scoring, or closed.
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
---@param fused? boolean
---@param targets? qhost.Target[] wider shapes to write it in, if it isn't fused
function Handle:write(buffer, path, dtype, fused, targets) end

---Buffers on their way to the disk, in fp32. host/adapter/save.h describes the steps.
---@class qhost.Save
local Save = {}

---@param draft? string the files' folder
---@param final? string the name that it takes once they are durable
function Save:start(draft, final) end

function Save:finish() end

---@return boolean
function Save:is_done() end

function Save:close() end

---@param paths table<qhost.Buffer, string>
---@param checksums_path string
---@param in_background? boolean if there is room for a copy in host memory
---@return qhost.Save
function Handle:open_save(paths, checksums_path, in_background) end

---Frees a buffer other than the masters. It comes back as zeros when it is next needed.
---@param buffer qhost.Buffer
function Handle:discard(buffer) end

---Frees what a KV cache that is short of memory would take, until it is next needed.
function Handle:lend() end

---@param options table<string, number> lr, max_grad_norm, weight_decay, beta1, beta2, eps, and adam_step (0 for SGD)
---@return number grad_norm
function Handle:step(options) end

---@return integer version it changes whenever the masters do
function Handle:version() end

function Handle:close() end

---@class qhost.Target
---@field module integer its number
---@field rank integer
---@field alpha number
---@field scale number which follows from those two

---An adapter of zeros.
---@param model qhost.ModelHandle
---@param targets qhost.Target[]
---@param storage { shared_outer: boolean, bf16_moments: boolean, offload?: boolean }
---@return qhost.AdapterHandle
function adapter.create(model, targets, storage) end

---The modules for which a PEFT folder's safetensors file has factors.
---@param model qhost.ModelHandle
---@param path string
---@return qhost.Target[]
---@return boolean shared_outer
function adapter.survey(model, path) end

---A file's CRC-32, for which each rank reads a share.
---@param path string
---@return integer
function adapter.checksum(path) end

return adapter

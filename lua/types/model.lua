---@meta qhost.native.model
local model = {}

---A matrix of the checkpoint, or one for each expert. Its number is its place in `modules()`.
---@class qhost.Module
---@field parent string empty, or ending in a dot
---@field leaf string
---@field role "embedding"|"head"|"router"|"indexer"|"attention"|"mlp"|"shared_expert"|"expert"
---@field matrices integer

---@class qhost.ModelFacts
---@field device "cpu"|"cuda"
---@field vocabulary integer
---@field base_bytes number
---@field held_bytes number
---@field peak_bytes number

---@class qhost.ModelHandle
local Handle = {}

---@return qhost.Module[]
function Handle:modules() end

---@return qhost.ModelFacts
function Handle:describe() end

---@param source string|integer a folder, or a seed to draw the weights from
---@param quantized integer[] module numbers
---@param device? string
---@param memory_limit integer bytes; 0 for none
function Handle:load(source, quantized, device, memory_limit) end

---Writes the tensors of a checkpoint.
---@param source string|integer a folder, or a seed to draw the weights from
---@param quantized integer[] module numbers
---@param folder string
---@param shard_bytes integer
function Handle:export(source, quantized, folder, shard_bytes) end

function Handle:close() end

---The model that a config.json describes, without weights.
---@param config_path string
---@return qhost.ModelHandle
function model.declare(config_path) end

return model

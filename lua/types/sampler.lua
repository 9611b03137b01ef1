---@meta qhost.native.sampler
local sampler = {}

---@class qhost.Completion
---@field tokens integer[]
---@field logp number[]
---@field finish "stop"|"length"

---@class qhost.SamplerHandle
local Handle = {}

---The `n` completions of the first prompt, then those of the next.
---@param prompts integer[][]
---@param options table n, max_tokens, temperature, top_k, top_p, seed, stream, allowed, stop_ids, stop_strings, tokenizer
---@return qhost.Completion[]
function Handle:sample(prompts, options) end

function Handle:close() end

---@param model qhost.ModelHandle
---@param adapter? qhost.AdapterHandle
---@return qhost.SamplerHandle
function sampler.create(model, adapter) end

return sampler

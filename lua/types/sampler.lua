---@meta qhost.native.sampler
local sampler = {}

---@class qhost.Completion
---@field tokens integer[]
---@field logp number[]
---@field finish "stop"|"length"

---The `n` completions of the first prompt, then those of the next.
---@param model qhost.ModelHandle
---@param adapter? qhost.AdapterHandle
---@param prompts integer[][]
---@param options table n, max_tokens, temperature, top_k, top_p, seed, stream, allowed, stop_ids, stop_strings, tokenizer
---@return qhost.Completion[]
function sampler.sample(model, adapter, prompts, options) end

return sampler

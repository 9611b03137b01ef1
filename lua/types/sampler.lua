---@meta qhost.native.sampler
local sampler = {}

---@class qhost.SamplerHandle
local Handle = {}

---Sizes the cache once, for requests within these bounds. Without it, the cache follows the requests at hand.
---@param reservation { context: integer, n: integer, cache_tokens: integer }
function Handle:reserve(reservation) end

---@param adapter? qhost.AdapterHandle
---@param prompts integer[][]
---@param options table n, max_tokens, temperature, top_k, top_p, seed, stream, allowed, stop_ids, stop_strings, tokenizer, with_likeliest, speculate, most_drafts
---@param episodes? integer[] two for each prompt: its episode, numbered from 1, and how many tokens of that episode's
---last prompt come before it, all or 0
---@return integer request
function Handle:submit(adapter, prompts, options, episodes) end

---@param episode integer which has ended
function Handle:forget(episode) end

---Runs steps for about that long, and appends what they draw to `lists`. Seven numbers describe each token that ended
---its completion, was a draft, or comes with the likeliest: its request, its completion's place there, its own place,
---its Ending (host/sample/sampler.h), the likeliest token, its log-prob, and 1 if it was an accepted draft.
---@param seconds number
---@param lists? table<integer, number[][]> on rank 0, by request: each completion's tokens, and then its log-probs
---@return number[] news
---@return integer drawn
function Handle:advance(seconds, lists) end

---@param request? integer nil for all, which forgets the episodes too
function Handle:abort(request) end

---Forgets the cached prefixes.
function Handle:flush() end

---@return { steps: integer, preemptions: integer, prompt_tokens: integer, rows: integer, homes: integer, home_tokens: integer } counts so far, and the parts of a replica's cache
function Handle:counts() end

---What the MTP layer drafted for the first sequence, in the last step that was read.
---@return { token: integer, logp: number, entropy: number }[]
function Handle:mtp_drafts() end

function Handle:close() end

---@param model qhost.ModelHandle
---@param is_pipelined? boolean pads decoding steps and queues them ahead on the CPU too
---@return qhost.SamplerHandle
function sampler.create(model, is_pipelined) end

return sampler

-- The least time that one rank's work can take, computed from its share of the weights.
local modules = require "qhost.model.modules"
local stand_in = require "qhost.native.stand_in"
local tables = require "qhost.tables"

local BF16, NVFP4 = 2, 9 / 16 -- bytes a value

---Sizes are one rank's. A multiplication is a multiply-add, for one token.
---@class qhost.Costs: qhost.Shape
---@field settings qhost.PlanSettings
---@field replicas integer
---@field experts integer
---@field held_experts integer
---@field top_k integer
---@field most_keys number that a row attends to
---@field cache_bytes number for each token
---@field state_bytes number that a step moves for each sequence
---@field windows table<integer, integer> the sliding window of each layer that has one
---@field windowed table<integer, number> by window, the multiplications for each key in it
---@field bytes { always: number, expert: number } read in a step; `expert` is for one in every layer
---@field multiplications { always: number, expert: number, key: number, ranked_key: number } in training
local Costs = {}
Costs.__index = Costs

---Training multiplies by a frozen weight twice, and by an adapter's three times.
---@param kind "always"|"expert"
---@param bytes number
---@param frozen number
---@param trained number
function Costs:add(kind, bytes, frozen, trained)
  self.bytes[kind] = self.bytes[kind] + bytes
  self.multiplications[kind] = self.multiplications[kind] + 2 * frozen + 3 * trained
end

---@param module qhost.Module
---@param share qhost.ModuleShare
---@param weight_bytes number for each value
---@param rank integer of its adapter, or 0
function Costs:add_module(module, share, weight_bytes, rank)
  local weights, factors, per_key =
    share.rows * share.cols, rank * (share.rows + share.cols), self.multiplications
  if module.role == "expert" then
    local shared = self.settings.shared_outer and rank * self.hidden or 0
    self:add("always", shared * BF16, 0, 0)
    self:add("expert", weights * weight_bytes + (factors - shared) * BF16, weights, factors)
    self.experts, self.held_experts = module.matrices, share.matrices
    if self.expert_layers[#self.expert_layers] ~= share.layer then
      table.insert(self.expert_layers, share.layer)
    end
    return
  end
  local part = share.divided and 1 or 1 / self.tp -- of the rows: a lower bound repeats no work
  self:add("always", weights * weight_bytes + factors * BF16, part * weights, part * factors)
  -- GQA's queries are as wide as its values, whereas its q_proj may hold gates too.
  if module.leaf == "q_b_proj" then per_key.key = per_key.key + 3 * share.rows end
  local window = self.windows[share.layer]
  if module.leaf == "o_proj" and window then
    self.windowed[window] = (self.windowed[window] or 0) + 6 * share.cols
  elseif module.leaf == "o_proj" then
    per_key.key = per_key.key + (self.latents and 3 or 6) * share.cols
  end
  if module.leaf == "wq_b" then per_key.ranked_key = per_key.ranked_key + part * share.rows end
  if module.leaf == "weights_proj" then self.index_heads = share.rows end
  if rank > 0 and (module.leaf == "o_proj" or module.leaf == "kv_b_proj") then self.adapts_output = true end
  if module.leaf == "wk" then
    self.indexers, self.index_cols = self.indexers + 1, share.rows
  end
end

---@param block qhost.Block
---@param rope_cols integer
function Costs:add_block(block, rope_cols)
  if block.kind == "moe" then self.top_k = block.num_experts_per_tok end
  if block.sliding_window then self.windows[block.layer] = block.sliding_window end
  if block.kind ~= "mla" then return end
  local heads, key_cols = block.num_attention_heads / self.tp, block.kv_lora_rank + rope_cols
  self.latents, self.queries, self.attended =
    block.q_lora_rank + key_cols, heads * key_cols, heads * block.kv_lora_rank
  if type(block.indexer) == "table" then self.most_keys = block.indexer.index_topk end
end

---@param handle qhost.ModelHandle
---@param description qhost.Description
---@param quantized integer[] module numbers
---@param ranks integer
---@param settings qhost.PlanSettings
---@return qhost.Costs
function Costs.new(handle, description, quantized, ranks, settings)
  local facts, all, shares = handle:describe(), handle:modules(), stand_in.shares(handle)
  local self = setmetatable({
    settings = settings,
    tp = facts.tp,
    replicas = ranks / facts.tp,
    ep_replicas = math.max(1, facts.ep * facts.etp / facts.tp),
    splits_rows = facts.ep * facts.etp < facts.tp,
    hidden = shares[1].cols,
    vocabulary = facts.vocabulary,
    layers = 0,
    expert_layers = {},
    experts = 0,
    held_experts = 0,
    top_k = 0,
    most_keys = math.huge,
    cache_bytes = facts.cache_bytes_per_token,
    -- A step reads half of a recurrent state. One in 16 reads the rest, and writes it all.
    state_bytes = facts.state_bytes * (facts.window > 0 and 1 or 0.5 + 1.5 / 16),
    windows = {},
    windowed = {},
    indexers = 0,
    index_cols = 0,
    index_heads = 0,
    bytes = { always = 0, expert = 0 },
    multiplications = { always = 0, expert = 0, key = 0, ranked_key = 0 },
  }, Costs)
  for _, block in ipairs(description.blocks) do
    self:add_block(block, description.rope.dim)
  end
  local is_quantized, is_target =
    tables.set(quantized), tables.set(modules.choose("targets", all, settings.targets))
  for number, module in ipairs(all) do
    self.layers = math.max(self.layers, shares[number].layer + 1)
    if module.role ~= "embedding" or description.tie_word_embeddings then
      local rank = is_target[number] and settings.rank or 0
      self:add_module(module, shares[number], is_quantized[number] and NVFP4 or BF16, rank)
    end
  end
  return self
end

---@param bytes number
---@return number seconds
function Costs:reading(bytes) return bytes / (self.settings.copy_tb_s * 1e12) end

---@param multiplications number
---@return number seconds
function Costs:multiplying(multiplications) return 2 * multiplications / (self.settings.matmul_tflops * 1e12) end

---A decoding step reads the weights that it uses, and the cache. A shared prompt counts once.
---@param prompts integer
---@param samples integer of each
---@param length integer of a prompt
---@param new number the tokens that each sample has so far
---@param experts_hit number in a layer
---@param homes integer the ranks that divide the cache
---@return number seconds
function Costs:decoding(prompts, samples, length, new, experts_hit, homes)
  local cached = length + samples * new
  local ranked = length + new > self.most_keys and cached or 0
  local attended = math.min(cached, samples * self.most_keys)
  local index_bytes = self.indexers * self.index_cols * BF16
  local cache = prompts / homes * (attended * (self.cache_bytes - index_bytes) + ranked * index_bytes)
  local states = prompts * samples * self.state_bytes
  return self:reading(self.bytes.always + experts_hit * self.bytes.expert + cache + states)
end

---Training on the tokens at positions `first` to `last` of a sequence, with no recomputation, and MLA as if
---it were expanded.
---@param first integer from 1
---@param last integer
---@param picks number a token's, among this rank's experts
---@return number seconds
function Costs:training(first, last, picks)
  local m, total = self.multiplications, 0
  for keys = first, last do
    total = total + m.always + picks * m.expert + math.min(keys, self.most_keys) * m.key
    if keys > self.most_keys then total = total + keys * m.ranked_key end
    for window, each in pairs(self.windowed) do
      total = total + math.min(keys, window) * each
    end
  end
  return self:multiplying(total)
end

return Costs

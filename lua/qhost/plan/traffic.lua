-- What one rank sends to the others, as host/model/exchange.c and by_rows.c have it, and the time of that.
local traffic = {}

traffic.COLLECTIVE_SECONDS = 10e-6 -- a small one within a node
traffic.LINK_GB_S = 370 -- that leave one rank over NVLink. `qhost doctor` measures both
traffic.F32 = 4 -- bytes a value

local BF16, SCORE_VALUES = 2, 4
local FEW_ROWS, NODE_GPUS = 32, 8

---Widths are in values for each token.
---@class qhost.Shape
---@field tp integer
---@field ep_replicas integer the replicas in an expert-parallel group
---@field splits_rows boolean several expert-parallel groups share a replica's rows
---@field hidden integer
---@field vocabulary integer
---@field layers integer
---@field expert_layers integer[]
---@field latents? integer MLA's, of the query and the key
---@field queries? integer MLA's, for this rank's heads
---@field attended? integer likewise
---@field indexers integer
---@field index_cols integer
---@field index_heads integer
---@field adapts_output? boolean attention's, which must then be recomputed

---@class qhost.Traffic
---@field bytes number for each row, within a node
---@field far_bytes number to other nodes
---@field collectives number

---A decoding step, or a training step's passes.
---@class qhost.Pass
---@field rows integer
---@field is_sparse boolean an indexer selects the keys
---@field has_homes? boolean each token is cached on one rank
---@field training? boolean forward, recomputed and backward

---@param shape qhost.Shape
---@param pass qhost.Pass
---@return qhost.Traffic
function traffic.of(shape, pass)
  local total = { bytes = 0, far_bytes = 0, collectives = 0 }
  local tp, ep_replicas, row, layers = shape.tp, shape.ep_replicas, shape.hidden * BF16, shape.layers
  local is_divided = pass.training or pass.rows > FEW_ROWS
  -- What goes into a block is sent again to recompute it, and each way has its reverse in the backward pass.
  local ins, outs = pass.training and 3 or 1, pass.training and 2 or 1

  ---An all-gather, a reduce-scatter or an all-to-all among a replica's ranks.
  ---@param times number
  ---@param bytes number
  local function within_replica(times, bytes)
    if tp == 1 then return end
    total.collectives, total.bytes = total.collectives + times, total.bytes + times * bytes * (tp - 1) / tp
  end

  ---A sum over a replica's ranks, in their order.
  ---@param times number
  ---@param replicas? integer whose rows it has, if not one's
  local function sum_rows(times, replicas)
    local is_few, bytes = pass.rows * (replicas or 1) <= FEW_ROWS, row * (replicas or 1)
    within_replica(is_few and times or 2 * times, is_few and tp * bytes or bytes)
  end

  if is_divided then
    within_replica(2 + 2 * layers * outs, row)
    within_replica(layers * ins, row)
    within_replica(layers * ins, (shape.latents or shape.hidden) * BF16)
    if pass.training and not shape.latents then within_replica(-1, row) end -- no gradient leaves the first block
    if pass.is_sparse or not pass.training then within_replica(shape.indexers, shape.index_cols * BF16) end
    if pass.is_sparse and pass.has_homes then
      within_replica(shape.indexers, shape.index_heads * traffic.F32)
    end
  else
    sum_rows(1 + 2 * layers)
  end
  if shape.queries and (pass.has_homes or is_divided and pass.is_sparse) then
    within_replica(layers * ins, shape.queries * BF16)
    within_replica(layers * (shape.adapts_output and ins or outs), shape.attended * BF16)
  end
  local padding = math.ceil(pass.rows / tp) * tp / pass.rows -- every rank scores as many rows
  within_replica(1, padding * shape.vocabulary * traffic.F32 / tp)
  within_replica(1, padding * SCORE_VALUES * traffic.F32)
  if pass.training then -- the head's gradient
    within_replica(1, padding * shape.vocabulary * BF16 / tp)
    sum_rows(1)
  end
  if shape.splits_rows then sum_rows(#shape.expert_layers) end

  if ep_replicas == 1 then return total end
  local exchanges, spans_nodes = #shape.expert_layers * (ins + outs), tp * ep_replicas > NODE_GPUS
  local key, sharers = spans_nodes and "far_bytes" or "bytes", spans_nodes and is_divided and tp or 1
  total.collectives, total[key] =
    total.collectives + exchanges, total[key] + exchanges * (ep_replicas - 1) * row / sharers
  if spans_nodes and is_divided then
    within_replica(exchanges, ep_replicas * row)
    within_replica(#shape.expert_layers, row)
  elseif spans_nodes then
    sum_rows(#shape.expert_layers, ep_replicas)
  end
  return total
end

---With no overlap between communication and compute.
---@param shape qhost.Shape
---@param pass qhost.Pass
---@param rates { link_gb_s: number, network_gb_s: number }
---@return number
function traffic.seconds(shape, pass, rates)
  local sent = traffic.of(shape, pass)
  local row_seconds = (sent.bytes / rates.link_gb_s + sent.far_bytes / rates.network_gb_s) / 1e9
  return sent.collectives * traffic.COLLECTIVE_SECONDS + pass.rows * row_seconds
end

return traffic

---@meta qhost.native.sweep
local sweep = {}

---@class qhost.SweepHandle
local Handle = {}

---Runs the next micro-batch, or returns nothing after the last. The scores are of its sequences in turn: the
---masked tokens when training, and otherwise all but the first.
---@return integer[]? members places in the batch
---@return number[] logp
---@return number[] entropy
---@return number[]? products three for each score, if asked for: SlopeProducts in kernels/backend.h
function Handle:forward() end

---@param d_logp number[]
---@param d_entropy number[]
function Handle:backward(d_logp, d_entropy) end

function Handle:close() end

---@param model qhost.ModelHandle
---@param adapter? qhost.AdapterHandle
---@param batch qhost.Sequence[]
---@param options { training?: boolean, slope_products?: boolean, row_limit: integer, recompute?: boolean }
---@return qhost.SweepHandle
function sweep.begin(model, adapter, batch, options) end

return sweep

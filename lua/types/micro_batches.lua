---@meta qhost.native.micro_batches
local micro_batches = {}

---@class qhost.MicroBatchesHandle
local Handle = {}

---Runs the next micro-batch, or returns nothing after the last. The scores are of its sequences in turn: the
---masked tokens when training, and otherwise all but the first.
---@return integer[]? members places in the batch
---@return qhost.Array logp
---@return qhost.Array entropy
---@return qhost.Array[]? products if asked for: one for each field of GradientProducts in kernels/backend.h
function Handle:forward() end

---The likeliest token in place of each that the micro-batch scored, if the options asked for it.
---@return qhost.Array tokens
---@return qhost.Array logp
function Handle:likeliest() end

---@param d_logp string from array.floats
---@param d_entropy string
function Handle:backward(d_logp, d_entropy) end

function Handle:close() end

---@alias qhost.MicroBatchOptions { training?: boolean, gradient_products?: boolean, likeliest?: boolean, row_limit: integer, recompute?: boolean }

---@param model qhost.ModelHandle
---@param adapter? qhost.AdapterHandle
---@param batch? qhost.Sequence[] on rank 0
---@param options qhost.MicroBatchOptions
---@return qhost.MicroBatchesHandle
function micro_batches.begin(model, adapter, batch, options) end

return micro_batches

-- A policy's adapter as it once was: a reference for KL and DPO. It holds only the bf16 factors.
local inference = require "qhost.model.inference"
local options = require "qhost.options"

local snapshot = {}

---@class qhost.Snapshot
---@field model qhost.Model
---@field package _handle qhost.AdapterHandle
---@field package _sampler qhost.Sampler
local Snapshot = {}
Snapshot.__index = Snapshot

---@param model qhost.Model
---@param source qhost.AdapterHandle
---@param seed integer
---@return qhost.Snapshot
function snapshot.new(model, source, seed)
  collectgarbage() -- the collector doesn't see the device memory behind a dropped snapshot
  local handle = source:snapshot()
  local sampler = inference.sampler(model._handle, handle, seed)
  return setmetatable({ model = model, _handle = handle, _sampler = sampler }, Snapshot)
end

---@param batch qhost.Sequence[]
---@return qhost.Score[]
function Snapshot:score(batch)
  options.check_self(self, Snapshot, "snapshot", "score")
  return inference.score(self.model, self._handle, batch)
end

---@param prompts integer[][]
---@param opts? qhost.SampleOptions
---@return qhost.Sequence[][]
function Snapshot:sample(prompts, opts)
  options.check_self(self, Snapshot, "snapshot", "sample")
  return inference.sample(self.model, self._sampler, prompts, opts)
end

function Snapshot:close()
  options.check_self(self, Snapshot, "snapshot", "close")
  self._sampler.engine:close()
  self._handle:close()
end

return snapshot

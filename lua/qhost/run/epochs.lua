-- run:batch: a run's examples, in shuffled epochs.
local data = require "qhost.data"
local fail = require "qhost.fail"
local launch = require "qhost.launch"
local options = require "qhost.options"
local progress = require "qhost.progress"

local epochs = {}

---@class qhost.Epochs
---@field package config table<string, any>
---@field package examples any[]
---@field package batch_size integer
---@field package place { taken: integer } which the checkpoints hold
local Epochs = {}
Epochs.__index = Epochs

---Sets `steps` to what `epochs` takes. If the command line gives both, the run ends with whichever comes first.
---@param config table<string, any>
---@param steps_an_epoch number
function epochs.fit_steps(config, steps_an_epoch)
  local count = rawget(config, "epochs")
  if not count then return end
  if type(count) ~= "number" or not (count > 0 and count < math.huge) then
    fail("q.run: epochs must be a number above 0, got %s", count)
  end
  local steps = math.ceil(count * steps_an_epoch - 1e-9)
  if launch.overrides.steps and config.steps ~= steps then
    progress.sayf("epochs=%g takes %d steps, and steps=%d: the fewer apply", count, steps, config.steps)
    steps = math.min(steps, config.steps)
  end
  rawset(config, "steps", steps)
end

---@param run qhost.Run
---@param config table<string, any>
---@param examples any[]
---@param batch_size integer
---@param steps_done integer gives the position, if the checkpoint has none
---@return qhost.Epochs
function epochs.new(run, config, examples, batch_size, steps_done)
  local place = run:keep("qhost.epochs", { taken = steps_done * batch_size })
  return setmetatable(
    { config = config, examples = examples, batch_size = batch_size, place = place },
    Epochs
  )
end

---@param self qhost.Epochs
---@return number
local function examples_left(self)
  return math.ceil((rawget(self.config, "epochs") or math.huge) * #self.examples - 1e-9) - self.place.taken
end

---@param count? integer
---@return any[] batch short or empty at the end of the last epoch
function Epochs:take(count)
  local schema = { count = { type = "integer", min = 0, default = self.batch_size } }
  local batch, seed = {}, rawget(self.config, "seed") or 0
  for i = 1, math.min(options.check("run:batch", { count = count }, schema).count, examples_left(self)) do
    batch[i] = data.batch(self.examples, { seed = seed, step = self.place.taken + i, size = 1 })[1]
  end
  self.place.taken = self.place.taken + #batch
  return batch
end

---@return number
function Epochs:done() return self.place.taken / #self.examples end

---@return boolean
function Epochs:is_over() return examples_left(self) <= 0 end

return epochs

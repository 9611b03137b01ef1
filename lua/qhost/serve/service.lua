-- The model behind the routes: it admits requests to the engine, and lets their handlers follow them.
local adapters = require "qhost.serve.adapters"
local common_settings = require "qhost.common_settings"
local engine = require "qhost.model.engine"
local exchange = require "qhost.serve.exchange"
local fail = require "qhost.fail"
local fields = require "qhost.serve.fields"
local inference = require "qhost.model.inference"
local internals = require "qhost.model.internals"
local progress = require "qhost.progress"
local reader = require "qhost.serve.reader"
local system = require "qhost.native.system"
local tables = require "qhost.tables"

local service = {}

local SLICE_SECONDS = 0.02 -- of sampling, between looks at the network
local MIN_DECODE_SECONDS = 1 -- of sampling, between uses of the model that drop the KV cache

---One completion of a request.
---@class qhost.Output
---@field index integer from 0, within the request
---@field id string
---@field ask qhost.Ask
---@field completion qhost.Completion
---@field reader qhost.Reader
---@field job? qhost.SampleRequest
---@field prompt_score? qhost.Score
---@field given? { reasoning?: string, content: string } of a chat's message, so far
---@field reported integer tokens that the handler has been shown
---@field is_reported? boolean to its end

---@class qhost.Service: qhost.Served
---@field model qhost.Model
---@field adapters qhost.ServedAdapters
---@field is_stopping? boolean
---@field package engine qhost.Engine
---@field private active table<qhost.Output, true>
---@field private active_count integer
---@field private seed integer with `serial`, seeds the requests that bring no seed
---@field private serial integer
---@field private has_cache? boolean
---@field private decoding_since? number when the first token was drawn after the cache was last lost
local Service = {}
Service.__index = Service

---@return integer
local function random_seed()
  local source, seed = assert(io.open("/dev/urandom", "rb")), 0
  for _, byte in ipairs { source:read(6):byte(1, 6) } do
    seed = seed * 256 + byte
  end
  source:close()
  return seed
end

---@param model qhost.Model
---@param folder? string of adapters
---@param settings qhost.ServeSettings
---@return qhost.Service
function service.new(model, folder, settings)
  if common_settings.get "speculate" == "mtp" and not internals.facts(model).has_mtp then
    fail "speculate=mtp needs a model with an MTP layer, and this one has none"
  end
  local positions = internals.facts(model).max_positions
  local self = setmetatable({
    model = model,
    tokenizer = model.tokenizer,
    vocab_size = model.vocab_size,
    context = math.min(settings.context, positions),
    max_queue = settings.max_queue,
    adapters = adapters.new(model, folder, settings),
    engine = engine.new(internals.model_handle(model)),
    active = {},
    active_count = 0,
    seed = random_seed(),
    serial = 0,
  }, Service)
  self.engine.handle:reserve {
    context = self.context,
    n = fields.MAX_SAMPLES,
    cache_tokens = settings.cache_tokens or (model.device == "cpu" and 2 ^ 16 or 2 ^ 20),
  }
  return self
end

---@return boolean
function Service:is_busy() return next(self.engine.requests) ~= nil end

---Samples for a moment.
function Service:advance()
  self.has_cache = true
  local ok, drawn = pcall(self.engine.advance, self.engine, SLICE_SECONDS)
  if ok then
    self.decoding_since = self.decoding_since or (drawn > 0 and system.clock() or nil)
    return
  end
  progress.say("qhost: sampling failed: " .. tostring(drawn))
  for _, job in pairs(self.engine.requests) do
    job.failure = tostring(drawn)
  end
  self.engine:abort_all()
end

---Scoring or loading an adapter drops the KV cache, so running requests must prefill again. This waits until they
---have decoded for a while since the last time, so that a stream of such requests can't starve them.
---@param request qhost.Exchange
function Service:await_workspace(request)
  while
    self.has_cache
    and self:is_busy()
    and system.clock() - (self.decoding_since or math.huge) < MIN_DECODE_SECONDS
  do
    request:wait()
  end
  self.has_cache, self.decoding_since = false, nil
end

---@return boolean flushed false while requests are running
function Service:flush()
  if self:is_busy() then return false end
  self.engine.handle:flush()
  return true
end

---@param completions integer
function Service:check_room(completions)
  if self.is_stopping then exchange.refuse(503, "the server is stopping") end
  if self.active_count + completions > self.max_queue then
    exchange.refuse(
      503,
      ("the queue is full, at %d completions (max_queue); try again"):format(self.max_queue)
    )
  end
end

---@private
---@param output qhost.Output
function Service:stop_output(output)
  if output.job then self.engine:abort(output.job) end
  output.completion.finish = output.completion.finish or "abort"
end

---@param prefix string of the ids to abort
function Service:abort(prefix)
  for output in pairs(self.active) do
    if output.id:sub(1, #prefix) == prefix then self:stop_output(output) end
  end
end

---Takes the request's places in the queue, until it ends.
---@private
---@param request qhost.Exchange
---@param asks qhost.Ask[]
---@return qhost.Output[]
function Service:admit(request, asks)
  local outputs = {}
  for _, ask in ipairs(asks) do
    self.serial = self.serial + 1
    local id = ask.rid or ("%012x%012x"):format(self.seed, self.serial)
    for i = 0, ask.sampling.n - 1 do
      local output =
        { index = #outputs, id = ask.sampling.n > 1 and id .. "_" .. i or id, ask = ask, reported = 0 }
      output.completion = { tokens = {}, logp = {}, likeliest = {} }
      outputs[#outputs + 1] = output
    end
  end
  self:check_room(#outputs)
  self.active_count = self.active_count + #outputs
  for _, output in ipairs(outputs) do
    self.active[output] = true
  end
  request:defer(function()
    self.active_count = self.active_count - #outputs
    for _, output in ipairs(outputs) do
      self.active[output] = nil
      self:stop_output(output)
    end
  end)
  return outputs
end

---@private
---@param group qhost.Output[] of one ask
---@param policy? qhost.Policy
function Service:submit(group, policy)
  local ask, job = group[1].ask, nil
  local max_tokens = assert(ask.sampling.max_tokens)
  local o =
    inference.engine_options(self.model, tables.merge(ask.sampling, { max_tokens = math.max(max_tokens, 1) }))
  o.with_likeliest = ask.with_likeliest
  if not o.seed then
    self.serial = self.serial + 1
    o.seed, o.stream = self.seed, self.serial
  end
  if max_tokens > 0 and not group[1].completion.finish then
    job = self.engine:submit(internals.adapter_handle(policy), { ask.tokens }, o)
  end
  for i, output in ipairs(group) do
    output.job, output.completion = job, job and job.completions[i] or output.completion
    if not job then output.completion.finish = group[1].completion.finish or "length" end
    output.reader = reader.new(output.completion, self.tokenizer, ask, o)
  end
end

---Scores the prompts that ask for it, together where they share an adapter.
---@private
---@param request qhost.Exchange
---@param asks qhost.Ask[]
---@param policies table<integer, qhost.Policy> by ask
---@return table<qhost.Ask, qhost.Score>
function Service:score_prompts(request, asks, policies)
  local scores, batch = {}, {}
  for i, ask in ipairs(asks) do
    batch[#batch + 1] = ask.score_from and ask or nil
    if batch[1] and (i == #asks or policies[i + 1] ~= policies[i]) then
      self:await_workspace(request)
      local adapter = internals.adapter_handle(policies[i])
      for index, score in ipairs(inference.score(self.model, adapter, batch, batch[1].with_likeliest)) do
        scores[batch[index]] = score
      end
      batch = {}
    end
  end
  return scores
end

---Starts a request's completions. They are aborted if it ends before they do.
---@param request qhost.Exchange
---@param asks qhost.Ask[]
---@return qhost.Output[] outputs the `n` of the first ask, then those of the next
function Service:start(request, asks)
  local policies = {}
  for i, ask in ipairs(asks) do
    policies[i] = ask.adapter and self.adapters:borrow(request, ask.adapter)
  end
  local outputs = self:admit(request, asks)
  local scores = self:score_prompts(request, asks, policies)
  local first = 1
  for i, ask in ipairs(asks) do
    self:submit({ unpack(outputs, first, first + ask.sampling.n - 1) }, policies[i])
    first = first + ask.sampling.n
  end
  for _, output in ipairs(outputs) do
    output.prompt_score = scores[output.ask]
  end
  return outputs
end

---Waits for the outputs to end.
---@param request qhost.Exchange
---@param outputs qhost.Output[]
---@param show? fun(output: qhost.Output) called when one has news. A slow client gets fewer, larger pieces.
function Service:follow(request, outputs, show)
  while true do
    local is_done = true
    for _, output in ipairs(outputs) do
      local completion = output.completion
      if output.job and output.job.failure then exchange.refuse(500, output.job.failure) end
      local has_news = #completion.tokens > output.reported or (completion.finish and not output.is_reported)
      if has_news and not (show and request:is_backed_up()) then
        if show then show(output) end
        output.reported, output.is_reported = #completion.tokens, completion.finish ~= nil
      end
      is_done = is_done and output.is_reported == true
    end
    if is_done then return end
    if self.is_stopping then self:check_room(0) end
    request:wait()
  end
end

return service

-- The sampling engine, which `sample` and `qhost serve` both drive: requests join and leave while others decode.
local ranks = require "qhost.ranks"

---@module "qhost.native.sampler"
local native = ranks.mirror "qhost.native.sampler"

local engine = {}

local DRAW_FIELDS = 8
local GOES_ON, NOT_FINITE, FINISHES = 0, 3, { "stop", "length" }

local drawn, drafted = 0, 0 -- tokens, by all engines

---@return fun(): number? since the tokens that a step has given a sequence from now until then, if any
function engine.watch_speculation()
  local drawn_before, drafted_before = drawn, drafted
  return function()
    local tokens = drawn - drawn_before
    return tokens > 0 and tokens / (tokens - (drafted - drafted_before)) or nil
  end
end

---@class qhost.Completion
---@field tokens integer[]
---@field logp number[]
---@field finish? "stop"|"length"|"abort" nil until it ends; only the server aborts
---@field likeliest? { token: integer, logp: number }[] for each token, if the request asked
---@field accepted_drafts? integer
---@field routes? (string|false)[] the experts that a server chose for each token

---@class qhost.Request
---@field id integer
---@field completions qhost.Completion[] the `n` of the first prompt, then those of the next
---@field max_tokens integer
---@field unfinished integer
---@field drawn integer tokens so far
---@field spared integer of `max_tokens`, by the completions that have ended
---@field failure? string

---@class qhost.Engine
---@field handle qhost.SamplerHandle
---@field requests table<integer, qhost.Request> the unfinished ones, by id
local Engine = {}
Engine.__index = Engine

---@param model qhost.ModelHandle
---@param is_pipelined? boolean as a GPU's steps always are; for tests
---@return qhost.Engine
function engine.new(model, is_pipelined)
  return setmetatable({ handle = native.create(model, is_pipelined), requests = {} }, Engine)
end

---@param adapter? qhost.AdapterHandle
---@param prompts integer[][]
---@param o table from inference.engine_options, with a seed
---@return qhost.Request request which `advance` fills in
function Engine:submit(adapter, prompts, o)
  local id, completions = self.handle:submit(adapter, prompts, o), {}
  for i = 1, #prompts * o.n do
    completions[i] =
      { tokens = {}, logp = {}, accepted_drafts = 0, likeliest = o.with_likeliest and {} or nil }
  end
  self.requests[id] = {
    id = id,
    completions = completions,
    max_tokens = o.max_tokens,
    unfinished = #completions,
    drawn = 0,
    spared = 0,
  }
  return self.requests[id]
end

---Runs steps for about that long. If it raises an error, every request is lost.
---@param seconds number
---@return integer drawn
function Engine:advance(seconds)
  local draws, length = self.handle:advance(seconds)
  for at = 1, length, DRAW_FIELDS do
    local request, ending = self.requests[draws[at]], draws[at + 4]
    local completion = request.completions[draws[at + 1]]
    local count = #completion.tokens + 1
    completion.tokens[count], completion.logp[count] = draws[at + 2], draws[at + 3]
    if completion.likeliest then
      completion.likeliest[count] = { token = draws[at + 5], logp = draws[at + 6] }
    end
    if draws[at + 7] == 1 then
      completion.accepted_drafts, drafted = completion.accepted_drafts + 1, drafted + 1
    end
    request.drawn = request.drawn + 1
    if ending ~= GOES_ON then
      completion.finish = FINISHES[ending]
      request.unfinished, request.spared = request.unfinished - 1, request.spared + request.max_tokens - count
      if ending == NOT_FINITE then request.failure = "the model's logits aren't finite" end
      if request.unfinished == 0 then self.requests[request.id] = nil end
    end
  end
  drawn = drawn + length / DRAW_FIELDS
  return length / DRAW_FIELDS
end

---@param request qhost.Request it may have ended
function Engine:abort(request)
  if not self.requests[request.id] then return end
  self.handle:abort(request.id)
  self.requests[request.id] = nil
end

function Engine:abort_all()
  self.handle:abort()
  self.requests = {}
end

function Engine:close() self.handle:close() end

return engine

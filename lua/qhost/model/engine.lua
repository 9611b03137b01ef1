-- The sampling engine, which `sample` and `qhost serve` both drive: requests join and leave while others decode.
local ranks = require "qhost.ranks"
local tables = require "qhost.tables"

---@module "qhost.native.sampler"
local native = ranks.mirror "qhost.native.sampler"

local engine = {}

local NEWS_FIELDS = 7
local GOES_ON, NOT_FINITE, FINISHES = 0, 3, { "stop", "length" }

local drawn, drafted = 0, 0 -- tokens, by all engines

---@return fun(): number? mean gives the tokens for each decoding step of a sequence, since this call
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

---@class qhost.SampleRequest
---@field id integer
---@field completions qhost.Completion[] the `n` of the first prompt, then those of the next
---@field max_tokens integer
---@field unfinished integer
---@field unused_tokens integer what the completions that have ended left of `max_tokens`
---@field failure? string

---@class qhost.Engine
---@field handle qhost.SamplerHandle
---@field requests table<integer, qhost.SampleRequest> the unfinished ones, by id
---@field package lists table<integer, number[][]> of those: each completion's `tokens`, and then its `logp`
---@field package episodes table<table, { number: integer, tokens?: integer[], sent: integer }> by the caller's key
---@field package episode_count integer
local Engine = {}
Engine.__index = Engine

---@param model qhost.ModelHandle
---@param is_pipelined? boolean as a GPU's steps always are; for tests
---@return qhost.Engine
function engine.new(model, is_pipelined)
  local handle = native.create(model, is_pipelined)
  return setmetatable(
    { handle = handle, requests = {}, lists = {}, episodes = {}, episode_count = 0 },
    Engine
  )
end

---@param self qhost.Engine
---@param prompts integer[][]
---@param keys table[]
---@return integer[][] unsent the end of each prompt that the sampler lacks
---@return integer[] episodes as the handle takes them
local function continue_episodes(self, prompts, keys)
  local unsent, episodes = {}, {}
  for i, tokens in ipairs(prompts) do
    if not self.episodes[keys[i]] then
      self.episode_count = self.episode_count + 1
      self.episodes[keys[i]] = { number = self.episode_count, sent = 0 }
    end
    local episode = self.episodes[keys[i]]
    local sent = episode.tokens == tokens and episode.sent or 0
    unsent[i] = tables.slice(tokens, sent + 1)
    episodes[2 * i - 1], episodes[2 * i] = episode.number, sent
    episode.tokens, episode.sent = tokens, #tokens
  end
  return unsent, episodes
end

---@param adapter? qhost.AdapterHandle
---@param prompts integer[][]
---@param o table from inference.engine_options, with a seed
---@param keys? table[] each prompt's episode. If it is the list that this gave last, it may only have grown, by
---the completion and more, and then only its new tokens are read.
---@return qhost.SampleRequest request which `advance` fills in
function Engine:submit(adapter, prompts, o, keys)
  local episodes
  if keys then
    prompts, episodes = continue_episodes(self, prompts, keys)
  end
  local id, completions, lists = self.handle:submit(adapter, prompts, o, episodes), {}, {}
  for i = 1, #prompts * o.n do
    completions[i] =
      { tokens = {}, logp = {}, accepted_drafts = 0, likeliest = o.with_likeliest and {} or nil }
    lists[2 * i - 1], lists[2 * i] = completions[i].tokens, completions[i].logp
  end
  self.lists[id] = lists
  self.requests[id] = {
    id = id,
    completions = completions,
    max_tokens = o.max_tokens,
    unfinished = #completions,
    unused_tokens = 0,
  }
  return self.requests[id]
end

---Runs steps for about that long. If it raises an error, every request is lost.
---@param seconds number
---@return integer drawn
function Engine:advance(seconds)
  local news, tokens = self.handle:advance(seconds, ranks.unsent(self.lists))
  for at = 1, #news, NEWS_FIELDS do
    local request, count, ending = self.requests[news[at]], news[at + 2], news[at + 3]
    local completion = request.completions[news[at + 1]]
    if completion.likeliest then
      completion.likeliest[count] = { token = news[at + 4], logp = news[at + 5] }
    end
    if news[at + 6] == 1 then
      completion.accepted_drafts, drafted = completion.accepted_drafts + 1, drafted + 1
    end
    if ending ~= GOES_ON then
      completion.finish = FINISHES[ending]
      request.unfinished, request.unused_tokens =
        request.unfinished - 1, request.unused_tokens + request.max_tokens - count
      if ending == NOT_FINITE then request.failure = "the model's logits aren't finite" end
      if request.unfinished == 0 then
        self.requests[request.id], self.lists[request.id] = nil, nil
      end
    end
  end
  drawn = drawn + tokens
  return tokens
end

---@param request qhost.SampleRequest it may have ended
function Engine:abort(request)
  if not self.requests[request.id] then return end
  self.handle:abort(request.id)
  self.requests[request.id], self.lists[request.id] = nil, nil
end

---@param key table of an episode that has ended
function Engine:forget(key)
  if self.episodes[key] then self.handle:forget(self.episodes[key].number) end
  self.episodes[key] = nil
end

function Engine:abort_all()
  self.handle:abort()
  self.requests, self.lists, self.episodes, self.episode_count = {}, {}, {}, 0
end

function Engine:close() self.handle:close() end

return engine

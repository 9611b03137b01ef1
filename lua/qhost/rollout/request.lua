-- The requests that one call of policy:sample makes: one for each completion.
local fail = require "qhost.fail"
local options = require "qhost.options"
local random = require "qhost.random"
local tables = require "qhost.tables"

local request = {}

---@class qhost.rollout.Request
---@field prompt integer[]
---@field max_tokens integer
---@field seed integer
---@field options table from request.options
---@field version qhost.rollout.Version every attempt names this adapter, whatever has been published since

---Checks ids as the in-process sampler does. The copy is safe from a recipe that goes on to change its list.
---@param name string
---@param list any
---@param vocab_size integer
---@return integer[] copy
local function token_ids(name, list, vocab_size)
  if type(list) ~= "table" then fail("%s must be a list of token ids, got %s", name, type(list)) end
  local copy = {}
  for i = 1, #list do
    local id = list[i]
    if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= vocab_size then
      local message = "%s[%d] is %s, but token ids are integers in the range 0 to %d"
      fail(message, name, i, type(id) == "number" and id or type(id), vocab_size - 1)
    end
    copy[i] = id
  end
  return copy
end

local TEMPERATURE = { temperature = { type = "number", min = 1e-6, max = 1e6 } }

---@param o table the sampler's options; what is missing is as for plain sampling
---@param vocab_size integer
---@return table options
function request.options(o, vocab_size)
  options.check("sample", { temperature = o.temperature }, TEMPERATURE)
  local allowed = o.allowed and token_ids("allowed", o.allowed, vocab_size)
  local stop_ids, stop_strings = token_ids("stop", o.stop_ids or {}, vocab_size), o.stop_strings or {}
  if allowed and #allowed == 0 then fail "allowed must list at least one token id" end
  if tables.set(stop_strings)[""] then fail "a stop string can't be empty" end
  local is_greedy = o.top_p == 0 -- which servers refuse
  return {
    temperature = o.temperature or 1,
    top_p = not is_greedy and o.top_p or 1,
    top_k = is_greedy and 1 or math.min(o.top_k or 0, vocab_size),
    ignore_eos = o.ignore_eos or false,
    stop_ids = stop_ids,
    stop_strings = stop_strings,
    allowed = allowed,
    is_stop = tables.set(stop_ids),
    is_allowed = allowed and tables.set(allowed),
    wants_routes = o.wants_routes,
  }
end

---@param prompts any[]
---@param o table the sampler's options, with `n`, `max_tokens`, `seed` and `stream`
---@param facts qhost.ModelFacts
---@return qhost.rollout.Request[] requests prompt by prompt, and as yet with no version
function request.list(prompts, o, facts)
  local requests, shared = {}, request.options(o, facts.vocabulary)
  local seeds = random.new("rollout", o.seed, o.stream)
  for index, given in ipairs(prompts) do
    local prompt = token_ids(("prompts[%d]"):format(index), given, facts.vocabulary)
    if #prompt < 1 or #prompt >= facts.max_positions then
      local message =
        "prompts[%d] has %d token ids, but a prompt takes from 1 to %d (max_position_embeddings - 1)"
      fail(message, index, #prompt, facts.max_positions - 1)
    end
    for _ = 1, o.n do
      requests[#requests + 1] = {
        prompt = prompt,
        max_tokens = math.min(o.max_tokens, facts.max_positions - #prompt),
        seed = seeds:integer(0, 2 ^ 31 - 1),
        options = shared,
      }
    end
  end
  return requests
end

return request

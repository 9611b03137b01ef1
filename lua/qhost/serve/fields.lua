-- Checks the fields of a request's JSON. Each function raises a message for the client.
local fail = require "qhost.fail"
local json = require "qhost.json"
local options = require "qhost.options"
local tables = require "qhost.tables"

local fields = {}

fields.MAX_SAMPLES = 256 -- of one prompt
local MAX_STOPS, LONGEST_STOP = 256, 256

---What parsing needs to know of the server.
---@class qhost.Served
---@field vocab_size integer
---@field context integer tokens of a prompt and its completion
---@field max_queue integer
---@field tokenizer? qhost.Tokenizer

---One prompt of a request, and what to do with it.
---@class qhost.Ask
---@field tokens integer[]
---@field sampling qhost.SampleOptions whose `max_tokens` may be 0
---@field adapter? string
---@field rid? string
---@field keeps_special? boolean in the text
---@field keeps_stop? boolean
---@field with_logp? boolean
---@field with_likeliest? boolean
---@field with_token_text? boolean
---@field echoes? boolean the text and the log-probs start with the prompt's
---@field reply_form? qhost.ReplyForm of a chat
---@field score_from? integer the prompt's log-probs are wanted, after this many tokens

---@param value any
---@param neutral any
---@return boolean
local function is_neutral(value, neutral)
  if type(value) ~= "table" then return value == neutral end
  return next(value) == nil or (type(neutral) == "table" and json.encode(value) == json.encode(neutral))
end

---Checks an object against a schema. Null is the same as absent.
---@param name string
---@param object any
---@param schema table<string, qhost.Option>
---@param unsupported? table<string, any> fields that qhost lacks, each with the value at which it does nothing
---@return table<string, any>
function fields.check(name, object, schema, unsupported)
  if not json.is_object(object) then fail("%s must be a JSON object", name) end
  local given = {}
  for key, value in pairs(object) do
    local neutral = (unsupported or {})[key]
    if neutral == nil and value ~= json.null then given[key] = value end
    if neutral ~= nil and value ~= json.null and not is_neutral(value, neutral) then
      fail("%s: '%s' isn't supported", name, key)
    end
  end
  return options.check(name, given, schema)
end

---@param name string
---@param ids any
---@param served qhost.Served
---@return integer[]
function fields.token_ids(name, ids, served)
  if not json.is_list(ids) then fail("%s must be a list of token ids", name) end
  for i, id in ipairs(ids) do
    if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= served.vocab_size then
      fail("%s[%d] must be a token id from 0 to %d", name, i - 1, served.vocab_size - 1)
    end
  end
  return ids
end

---@param name string the field that needs it
---@param served qhost.Served
---@return qhost.Tokenizer
function fields.tokenizer(name, served)
  if not served.tokenizer then fail("%s needs a tokenizer, and this model has none", name) end
  return served.tokenizer
end

---@param tokenizer qhost.Tokenizer
---@param text string
---@param adds_start boolean
---@return integer[]
local function encode(tokenizer, text, adds_start)
  local ids, start = tokenizer:encode(text), tokenizer.start_ids
  if not adds_start or ids[1] == start[1] then return ids end
  return tables.extend(tables.slice(start), ids)
end

---@param name string
---@param value any a text, a list of ids, or a list of either
---@param served qhost.Served
---@param adds_start boolean whether a text gets the tokenizer's BOS, unless it spells that itself
---@return integer[][] prompts
---@return boolean is_batch
function fields.prompts(name, value, served, adds_start)
  local is_batch = json.is_list(value) and #value > 0 and type(value[1]) ~= "number"
  local prompts = is_batch and value or { value }
  if #prompts > served.max_queue then fail("%s has over %d prompts (max_queue)", name, served.max_queue) end
  for i, prompt in ipairs(prompts) do
    prompts[i] = type(prompt) == "string" and encode(fields.tokenizer(name, served), prompt, adds_start)
      or fields.token_ids(is_batch and ("%s[%d]"):format(name, i - 1) or name, prompt, served)
  end
  return prompts, is_batch
end

---The fields that SGLang's sampling_params and OpenAI's requests spell alike.
---@type table<string, qhost.Option>
fields.SAMPLING = {
  n = { type = "integer", min = 1, max = fields.MAX_SAMPLES, default = 1 },
  temperature = { type = "number", min = 0, max = 1e6, default = 1 },
  top_p = { type = "number", min = 0, max = 1, default = 1 },
  top_k = { type = "integer", min = -1, max = 2 ^ 31 - 1, default = -1 },
  stop = { type = "string|table", default = {} },
  stop_token_ids = { type = "table", default = {} },
  allowed_token_ids = { type = "table" },
  ignore_eos = { type = "boolean", default = false },
  skip_special_tokens = { type = "boolean", default = true },
  no_stop_trim = { type = "boolean", default = false },
}

fields.UNSUPPORTED_SAMPLING = {
  frequency_penalty = 0,
  presence_penalty = 0,
  repetition_penalty = 1,
  min_p = 0,
  logit_bias = {},
  regex = {},
  ebnf = {},
  json_schema = {},
  stop_regex = {},
}

---@param o table
---@param served qhost.Served
---@return (string|integer)[]
local function stops_of(o, served)
  local stops = type(o.stop) == "string" and { o.stop } or tables.merge(o.stop)
  if json.is_object(stops) or #stops + #o.stop_token_ids > MAX_STOPS then
    fail("stop and stop_token_ids must be lists, of at most %d items together", MAX_STOPS)
  end
  for _, stop in ipairs(stops) do
    if type(stop) ~= "string" or stop == "" or #stop > LONGEST_STOP then
      fail("each stop must be a string of 1 to %d bytes", LONGEST_STOP)
    end
    fields.tokenizer("stop", served)
  end
  return tables.extend(stops, fields.token_ids("stop_token_ids", o.stop_token_ids, served))
end

---A 64-bit seed may be too large for a Lua number. It then arrives as digits, and its last ones serve.
---@param seed? integer|string
---@return integer?
local function seed_of(seed)
  if type(seed) == "string" and not (seed:find "^%-?%d+$" and #seed > 15) then fail "a seed is an integer" end
  if type(seed) == "string" then return tonumber(seed:sub(-15)) end
  return seed and (math.abs(seed) <= 2 ^ 53 and seed or math.fmod(seed, 1e15))
end

---@param tokens integer[]
---@param o table checked fields of fields.SAMPLING, with `seed` and `max_tokens` where they were given
---@param default_max_tokens integer
---@param served qhost.Served
---@return qhost.Ask
function fields.ask(tokens, o, default_max_tokens, served)
  local room = served.context - #tokens
  if #tokens == 0 then fail "a prompt can't be empty" end
  if room < (o.max_tokens or 1) then
    local message = "the prompt's %d tokens and %.0f new ones exceed the context length of %d tokens"
    fail(message, #tokens, o.max_tokens or 1, served.context)
  end
  local allowed = o.allowed_token_ids and fields.token_ids("allowed_token_ids", o.allowed_token_ids, served)
  local most_allowed = math.max(served.vocab_size, 4096) -- ids may repeat
  if allowed and (#allowed == 0 or #allowed > most_allowed) then
    fail("allowed_token_ids must list 1 to %d ids", most_allowed)
  end
  return {
    tokens = tokens,
    keeps_special = not o.skip_special_tokens,
    keeps_stop = o.no_stop_trim,
    sampling = {
      n = o.n,
      max_tokens = o.max_tokens or math.min(default_max_tokens, room),
      temperature = o.temperature < 1e-6 and 0 or o.temperature,
      top_p = o.top_p,
      top_k = math.max(o.top_k, 0),
      stop = stops_of(o, served),
      ignore_eos = o.ignore_eos,
      allowed = allowed,
      seed = seed_of(o.seed),
    },
  }
end

return fields

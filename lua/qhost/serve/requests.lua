-- Turns the body of a request into what it asks for. It needs neither a socket nor a model.
local chats = require "qhost.serve.chats"
local fail = require "qhost.fail"
local fields = require "qhost.serve.fields"
local json = require "qhost.json"
local tables = require "qhost.tables"

local requests = {}

local SWITCH, TEXT = { type = "boolean", default = false }, { type = "string" }
local ON = { type = "boolean", default = true }
local SEED, COUNT = { type = "integer|string" }, { type = "integer", min = 0 }

---@class qhost.GenerationRequest
---@field asks qhost.Ask[]
---@field stream boolean
---@field is_batch? boolean
---@field model? string OpenAI's fields from here on
---@field with_usage? boolean in a stream
---@field with_ids? boolean

---@type table<string, fun(body: any, served: qhost.Served): table>
local PARSERS = {}

-- SGLang's API. In a batch, each of these fields may be a list with an entry for each prompt.

local SAMPLING_PARAMS = tables.merge(fields.SAMPLING, { max_new_tokens = COUNT, sampling_seed = SEED })
local UNSUPPORTED_PARAMS = tables.merge(fields.UNSUPPORTED_SAMPLING, {
  min_new_tokens = 0,
  structural_tag = {},
  custom_params = {},
})
SAMPLING_PARAMS.spaces_between_special_tokens = { type = "boolean" } -- no effect on a byte-level tokenizer

local PER_PROMPT = {
  sampling_params = { type = "table", default = json.object() },
  return_logprob = SWITCH,
  logprob_start_len = { type = "integer", min = -1, default = -1 },
  top_logprobs_num = { type = "integer", min = 0, max = 1, default = 0 },
  lora_path = TEXT,
  rid = TEXT,
}
local GENERATE = {
  input_ids = { type = "table" },
  text = { type = "string|table" },
  stream = SWITCH,
  return_text_in_logprobs = SWITCH,
  log_metrics = SWITCH,
}
for name in pairs(PER_PROMPT) do
  GENERATE[name] = { type = "table|string|number|boolean" }
end
local UNSUPPORTED_GENERATE = {
  return_routed_experts = false,
  routed_experts_start_len = 0,
  return_hidden_states = false,
  token_ids_logprob = {},
  input_embeds = {},
  image_data = {},
  audio_data = {},
  video_data = {},
  custom_logit_processor = {},
  session_params = {},
}

---@param o table
---@param index integer
---@param count? integer of the batch's prompts
---@return table<string, any>
local function fields_of_prompt(o, index, count)
  local own = json.object()
  for name in pairs(PER_PROMPT) do
    own[name] = o[name]
    if count and json.is_list(o[name]) then
      if #o[name] ~= count then fail("%s has %d entries for %d prompts", name, #o[name], count) end
      own[name] = o[name][index]
    end
  end
  if count and type(o.rid) == "string" then own.rid = ("%s_%d"):format(o.rid, index - 1) end
  return fields.check("request", own, PER_PROMPT)
end

PARSERS["/generate"] = function(body, served)
  local o = fields.check("request", body, GENERATE, UNSUPPORTED_GENERATE)
  if (o.text == nil) == (o.input_ids == nil) then fail "give either text or input_ids" end
  for _, item in ipairs(o.input_ids or type(o.text) == "table" and o.text or {}) do
    if (type(item) == "string") ~= (o.text ~= nil) then fail "text takes strings, and input_ids numbers" end
  end
  local prompts, is_batch =
    fields.prompts(o.text and "text" or "input_ids", o.text or o.input_ids, served, true)
  local asks = {}
  for i, tokens in ipairs(prompts) do
    local own = fields_of_prompt(o, i, is_batch and #prompts or nil)
    local params = fields.check("sampling_params", own.sampling_params, SAMPLING_PARAMS, UNSUPPORTED_PARAMS)
    if params.top_k == 0 then fail "top_k must be -1, for every token, or at least 1" end
    if own.logprob_start_len > #tokens then fail "logprob_start_len is past the prompt's end" end
    params.max_tokens, params.seed = params.max_new_tokens, params.sampling_seed
    local ask = fields.ask(tokens, params, 128, served)
    ask.adapter, ask.rid, ask.with_logp = own.lora_path, own.rid, own.return_logprob
    ask.with_likeliest, ask.with_token_text =
      ask.with_logp and own.top_logprobs_num > 0, o.return_text_in_logprobs
    if ask.with_logp and own.logprob_start_len >= 0 and own.logprob_start_len < #tokens then
      if ask.with_likeliest then fail "top_logprobs_num isn't supported with logprob_start_len" end
      ask.score_from = own.logprob_start_len
    end
    asks[i] = ask
  end
  return { asks = asks, stream = o.stream, is_batch = is_batch }
end

local NAME = { type = "string", required = true }

PARSERS["/load_lora_adapter"] = function(body)
  local o = fields.check("request", body, { lora_name = NAME, lora_path = NAME, pinned = SWITCH })
  if o.lora_name == "" or #o.lora_name > 256 or o.lora_name:find "%c" then
    fail "lora_name must be 1 to 256 printable bytes"
  end
  return o
end

PARSERS["/unload_lora_adapter"] = function(body) return fields.check("request", body, { lora_name = NAME }) end

PARSERS["/abort_request"] = function(body)
  return fields.check("request", body, { rid = { type = "string", default = "" }, abort_all = SWITCH })
end

-- OpenAI's API, with vLLM's fields for token ids.

local OPENAI = tables.merge(fields.SAMPLING, {
  model = TEXT,
  max_tokens = { type = "integer", min = 1 },
  seed = SEED,
  stream = SWITCH,
  stream_options = { type = "table", default = json.object() },
  return_token_ids = SWITCH,
  user = TEXT,
})
local UNSUPPORTED_OPENAI = tables.merge(fields.UNSUPPORTED_SAMPLING, {
  response_format = { type = "text" },
  min_tokens = 0,
  prompt_logprobs = {},
})

---@param o table
---@param prompts integer[][]
---@param default_max_tokens integer
---@param logprobs? integer how many alternatives
---@param served qhost.Served
---@return qhost.GenerationRequest
local function openai_request(o, prompts, default_max_tokens, logprobs, served)
  local streaming =
    fields.check("stream_options", o.stream_options, { include_usage = SWITCH, include_obfuscation = SWITCH })
  local asks = {}
  for i, tokens in ipairs(prompts) do
    asks[i] = fields.ask(tokens, o, default_max_tokens, served)
    asks[i].with_logp, asks[i].with_likeliest = logprobs ~= nil, logprobs == 1
  end
  return {
    asks = asks,
    stream = o.stream,
    model = o.model,
    with_usage = streaming.include_usage,
    with_ids = o.return_token_ids,
  }
end

local ALTERNATIVES = { type = "integer", min = 0, max = 1 }
local COMPLETION = tables.merge(OPENAI, {
  prompt = { type = "string|table", required = true },
  max_tokens = COUNT,
  logprobs = ALTERNATIVES,
  echo = SWITCH,
  add_special_tokens = ON,
})
local UNSUPPORTED_COMPLETION = tables.merge(UNSUPPORTED_OPENAI, { best_of = 1, suffix = "" })

PARSERS["/v1/completions"] = function(body, served)
  local o = fields.check("request", body, COMPLETION, UNSUPPORTED_COMPLETION)
  if o.max_tokens == 0 and not o.echo then fail "max_tokens must be at least 1, unless echo is true" end
  local prompts = fields.prompts("prompt", o.prompt, served, o.add_special_tokens)
  local asked = openai_request(o, prompts, 16, o.logprobs, served)
  for _, ask in ipairs(o.echo and asked.asks or {}) do
    ask.echoes, ask.score_from = true, o.logprobs and 0
  end
  return asked
end

local CHAT = tables.merge(OPENAI, {
  messages = { type = "table", required = true },
  max_completion_tokens = OPENAI.max_tokens,
  logprobs = SWITCH,
  top_logprobs = ALTERNATIVES,
  chat_template_kwargs = { type = "table", default = json.object() },
  metadata = { type = "table" },
  tools = { type = "table" },
  tool_choice = { type = "string|table", choices = { "auto", "none", "required" }, default = "auto" },
  parallel_tool_calls = ON,
  reasoning_effort = {
    type = "string",
    choices = { "none", "minimal", "low", "medium", "high", "xhigh", "max" },
  },
  separate_reasoning = { type = "boolean" },
})
local UNSUPPORTED_CHAT = tables.merge(UNSUPPORTED_OPENAI, {
  echo = false,
  functions = {},
  function_call = "none",
  modalities = { "text" },
  audio = {},
  prediction = {},
  store = false,
})

PARSERS["/v1/chat/completions"] = function(body, served)
  local o = fields.check("request", body, CHAT, UNSUPPORTED_CHAT)
  if o.top_logprobs and not o.logprobs then fail "top_logprobs needs logprobs = true" end
  local tokens, form = chats.read(o, served)
  o.max_tokens = o.max_completion_tokens or o.max_tokens
  local asked = openai_request(o, { tokens }, 4096, o.logprobs and (o.top_logprobs or 0) or nil, served)
  asked.asks[1].reply_form = form
  return asked
end

---@param path string
---@param text string
---@param served qhost.Served
---@return table
local function parse(path, text, served)
  local parsed, completions = PARSERS[path](json.decode(text), served), 0
  for _, ask in ipairs(parsed.asks or {}) do
    completions = completions + ask.sampling.n
  end
  if completions > served.max_queue then
    fail(
      "the request asks for %d completions, over the limit of %d (max_queue)",
      completions,
      served.max_queue
    )
  end
  return parsed
end

---The paths that take a JSON body.
---@type string[]
requests.paths = json.keys(PARSERS)

---Any bytes give a request or a message. Only a fault in qhost raises an error.
---@param path string one of `requests.paths`
---@param text string
---@param served qhost.Served
---@return table? request
---@return string? message
function requests.parse(path, text, served)
  local ok, result = pcall(parse, path, text, served)
  if ok then return result end
  if type(result) ~= "string" or result:find "^[%w/_]+%.lua:%d+:" then error(result, 0) end
  return nil, result
end

return requests

-- The routes of OpenAI's API. Each adapter is a model.
local exchange = require "qhost.serve.exchange"
local json = require "qhost.json"
local native_tokenizer = require("qhost.tokenizer").handle
local repair_utf8 = require("qhost.native.tokenizer").repair
local reply = require "qhost.reply"
local tables = require "qhost.tables"
local tool_calls = require "qhost.data.tool_calls"

local openai = {}

---@type table<string, qhost.Route>
openai.routes = {}

local STARTED = os.time()

---@param service qhost.Service
---@param name string
---@return boolean
function openai.is_base(service, name) return name == service.model.name or name == "default" end

---@param service qhost.Service
---@param name string
local function check_model(service, name)
  if openai.is_base(service, name) or service.adapters.loaded[name] then return end
  local known = table.concat({ service.model.name, unpack(service.adapters:names()) }, ", ")
  exchange.refuse(404, ("there is no model '%s'; this server has %s"):format(name:sub(1, 256), known))
end

---@param service qhost.Service
---@param name string
---@return table
local function describe_model(service, name)
  local parent = service.adapters.loaded[name] and service.model.name or json.null
  return {
    id = name,
    object = "model",
    created = STARTED,
    owned_by = "qhost",
    parent = parent,
    max_model_len = service.context,
  }
end

openai.routes["/v1/models"] = {
  methods = { GET = true },
  answer = function(service, request)
    local models = {}
    for i, name in ipairs { service.model.name, unpack(service.adapters:names()) } do
      models[i] = describe_model(service, name)
    end
    request:reply(200, { object = "list", data = models })
  end,
}

openai.routes["/v1/models/"] = {
  methods = { GET = true },
  answer = function(service, request)
    local name = request.path:match "^/v1/models/(.*)$"
    check_model(service, name)
    request:reply(200, describe_model(service, name))
  end,
}

---@param tokenizer? qhost.Tokenizer
---@param id integer
---@return string bytes which may be part of a character
local function token_bytes(tokenizer, id)
  return tokenizer and native_tokenizer(tokenizer):token_bytes(id) or "token_id:" .. id
end

---How the completions API or the chat API formats a choice. `first` is the first token to describe.
---@class qhost.Dialect
---@field prefix string of ids
---@field object string
---@field chunk_object string
---@field fill fun(choice: table, output: qhost.Output, is_chunk: boolean, tokenizer: qhost.Tokenizer?)
---@field logprobs fun(tokenizer: qhost.Tokenizer?, output: table, first: integer): table

---@type qhost.Dialect
local COMPLETION = {
  prefix = "cmpl-",
  object = "text_completion",
  chunk_object = "text_completion",
  fill = function(choice, output, is_chunk, tokenizer)
    local echoes = output.ask.echoes and (not is_chunk or output.reported == 0) and tokenizer
    choice.text = (echoes and echoes:decode(output.ask.tokens) or "") .. output.reader:read()
  end,
  logprobs = function(tokenizer, output, first)
    local logprobs = { tokens = {}, token_logprobs = {}, top_logprobs = {}, text_offset = {} }
    local function add(id, logp, likeliest)
      local bytes, at = token_bytes(tokenizer, id), #logprobs.tokens + 1
      local top = logp and { [repair_utf8(bytes)] = logp }
      if top and likeliest and likeliest.token ~= id then
        top[repair_utf8(token_bytes(tokenizer, likeliest.token))] = likeliest.logp
      end
      logprobs.tokens[at], logprobs.token_logprobs[at] = repair_utf8(bytes), logp or json.null
      logprobs.top_logprobs[at], logprobs.text_offset[at] = top or json.null, output.characters or 0
      output.characters = (output.characters or 0) + #bytes:gsub("[\128-\191]", "")
    end
    local completion, score = output.completion, output.prompt_score
    for i, id in ipairs(score and first == 1 and output.ask.tokens or {}) do
      add(id, i > 1 and score.logp[i], score.likeliest and score.likeliest[i])
    end
    for i = first, #completion.tokens do
      add(completion.tokens[i], completion.logp[i], output.ask.with_likeliest and completion.likeliest[i])
    end
    return logprobs
  end,
}

---@param read qhost.Reply
---@param form qhost.ReplyForm
---@param id string of the output
---@param is_chunk boolean
---@return table[]? calls nil if there is none, or one is malformed
local function format_calls(read, form, id, is_chunk)
  if read.is_malformed or not read.calls[1] then return nil end
  local formatted = {}
  for i, call in ipairs(form.one_call and { read.calls[1] } or read.calls) do
    formatted[i] = {
      index = is_chunk and i - 1 or nil,
      id = ("call_%s_%d"):format(id, i - 1),
      type = "function",
      ["function"] = { name = call.name, arguments = tool_calls.to_json(call.arguments) },
    }
  end
  return formatted
end

---@type qhost.Dialect
local CHAT = {
  prefix = "chatcmpl-",
  object = "chat.completion",
  chunk_object = "chat.completion.chunk",
  fill = function(choice, output, is_chunk)
    output.reader:read()
    local given, finish = output.given or { content = "" }, output.completion.finish
    local form = assert(output.ask.reply_form)
    local now = reply.read(output.reader.text, form, finish ~= nil)
    local calls = format_calls(now, form, output.id, is_chunk)
    local reasoning = now.reasoning and now.reasoning:sub(#(given.reasoning or "") + 1)
    reasoning = reasoning ~= "" and reasoning or nil
    output.given, choice[is_chunk and "delta" or "message"] =
      now, {
        role = (not is_chunk or output.reported == 0) and "assistant" or nil,
        content = calls and now.content == "" and json.null or now.content:sub(#given.content + 1),
        reasoning = reasoning, -- vLLM's name, and then SGLang's
        reasoning_content = reasoning,
        tool_calls = calls,
      }
    if calls and finish == "stop" then choice.finish_reason = "tool_calls" end
  end,
  logprobs = function(tokenizer, output, first)
    local function entry(id, logp)
      local bytes = token_bytes(tokenizer, id)
      return { token = repair_utf8(bytes), logprob = logp, bytes = { bytes:byte(1, -1) } }
    end
    local completion, content = output.completion, {}
    for i = first, #completion.tokens do
      local likeliest = output.ask.with_likeliest and completion.likeliest[i]
      content[#content + 1] = entry(completion.tokens[i], completion.logp[i])
      content[#content].top_logprobs = { likeliest and entry(likeliest.token, likeliest.logp) or nil }
    end
    return { content = content }
  end,
}

---@param dialect qhost.Dialect
---@param service qhost.Service
---@param asked qhost.GenerationRequest
---@param output qhost.Output
---@return table choice the whole, or in a stream what is new
local function choice_of(dialect, service, asked, output)
  local completion, first = output.completion, asked.stream and output.reported + 1 or 1
  local choice = {
    index = output.index,
    finish_reason = completion.finish or json.null,
    stop_reason = output.reader:matched() or json.null,
    logprobs = output.ask.with_logp and dialect.logprobs(service.tokenizer, output, first) or json.null,
  }
  dialect.fill(choice, output, asked.stream, service.tokenizer)
  if not asked.with_ids then return choice end
  choice.token_ids = tables.slice(completion.tokens, first)
  choice.prompt_token_ids = first == 1 and output.ask.tokens or nil
  return choice
end

---@param asks qhost.Ask[]
---@param outputs qhost.Output[]
---@return table
local function usage_of(asks, outputs)
  local prompt, completion = 0, 0
  for _, ask in ipairs(asks) do
    prompt = prompt + #ask.tokens
  end
  for _, output in ipairs(outputs) do
    completion = completion + #output.completion.tokens
  end
  return { prompt_tokens = prompt, completion_tokens = completion, total_tokens = prompt + completion }
end

---@param dialect qhost.Dialect
---@return qhost.Route
local function generation_route(dialect)
  ---@param service qhost.Service
  ---@param request qhost.Exchange
  ---@param asked qhost.GenerationRequest
  local function answer(service, request, asked)
    local name, created = asked.model or service.model.name, os.time()
    check_model(service, name)
    for _, ask in ipairs(asked.asks) do
      ask.adapter = service.adapters.loaded[name] and name
    end
    local outputs = service:start(request, asked.asks)
    local function envelope(choices, usage)
      local id, object =
        dialect.prefix .. outputs[1].id, asked.stream and dialect.chunk_object or dialect.object
      return { id = id, object = object, created = created, model = name, choices = choices, usage = usage }
    end
    if asked.stream then
      service:follow(
        request,
        outputs,
        function(output) request:send(envelope { choice_of(dialect, service, asked, output) }) end
      )
      if asked.with_usage then request:send(envelope({}, usage_of(asked.asks, outputs))) end
      return
    end
    service:follow(request, outputs)
    local choices = {}
    for i, output in ipairs(outputs) do
      choices[i] = choice_of(dialect, service, asked, output)
    end
    request:reply(200, envelope(choices, usage_of(asked.asks, outputs)))
  end
  return { methods = { POST = true }, answer = answer }
end

openai.routes["/v1/completions"] = generation_route(COMPLETION)
openai.routes["/v1/chat/completions"] = generation_route(CHAT)

return openai

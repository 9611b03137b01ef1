-- The routes of SGLang's native API, and the upload of adapters.
local exchange = require "qhost.serve.exchange"
local json = require "qhost.json"
local openai = require "qhost.serve.openai"
local system = require "qhost.native.system"

---@type table<string, qhost.Route>
local routes = {}

---@param output qhost.Output
---@return table|userdata
local function finish_reason(output)
  local finish = output.completion.finish
  if finish == "stop" then return { type = finish, matched = output.reader:matched() } end
  if finish == "length" then return { type = finish, length = #output.completion.tokens } end
  if finish == nil then return json.null end
  return { type = finish, message = "Aborted", status_code = json.null, err_type = json.null }
end

---@param meta table
---@param output qhost.Output
---@param tokenizer? qhost.Tokenizer
local function add_logprobs(meta, output, tokenizer)
  local ask, completion = output.ask, output.completion
  local function triple(logp, id)
    return { logp, id, ask.with_token_text and tokenizer and tokenizer:decode { id } or json.null }
  end
  meta.input_token_logprobs, meta.output_token_logprobs = {}, {}
  meta.output_top_logprobs = ask.with_likeliest and {} or nil
  for i = (ask.score_from or #ask.tokens) + 1, #ask.tokens do
    local logp = i > ask.score_from + 1 and output.prompt_score.logp[i] or json.null
    table.insert(meta.input_token_logprobs, triple(logp, ask.tokens[i]))
  end
  for i, id in ipairs(completion.tokens) do
    meta.output_token_logprobs[i] = triple(completion.logp[i], id)
    if ask.with_likeliest then
      meta.output_top_logprobs[i] = { triple(completion.likeliest[i].logp, completion.likeliest[i].token) }
    end
  end
end

routes["/generate"] = {
  methods = { POST = true, PUT = true },
  ---@param asked qhost.GenerationRequest
  answer = function(service, request, asked)
    local began = system.clock()
    local outputs = service:start(request, asked.asks)
    local is_list = asked.is_batch or #outputs > 1
    local function describe(output)
      local meta = {
        id = output.id,
        finish_reason = finish_reason(output),
        prompt_tokens = #output.ask.tokens,
        completion_tokens = #output.completion.tokens,
        weight_version = "default",
        e2e_latency = output.completion.finish and system.clock() - began,
      }
      if output.ask.with_logp then add_logprobs(meta, output, service.tokenizer) end
      output.reader:read()
      return { text = output.reader.text, output_ids = output.completion.tokens, meta_info = meta }
    end
    if asked.stream then
      return service:follow(request, outputs, function(output)
        local event = describe(output)
        event.index = is_list and output.index or nil
        request:send(event)
      end)
    end
    service:follow(request, outputs)
    local replies = {}
    for i, output in ipairs(outputs) do
      replies[i] = describe(output)
    end
    request:reply(200, is_list and replies or replies[1])
  end,
}

---@param service qhost.Service
---@param refusal? qhost.Refusal
---@return table
local function adapter_reply(service, refusal)
  local paths = json.object()
  for name, adapter in pairs(service.adapters.loaded) do
    paths[name] = adapter.path
  end
  return { success = not refusal, error_message = refusal and refusal.message or "", loaded_adapters = paths }
end

routes["/load_lora_adapter"] = {
  methods = { POST = true },
  error_body = adapter_reply,
  answer = function(service, request, asked)
    if openai.is_base(service, asked.lora_name) then exchange.refuse(400, "that name is the base model's") end
    service:await_workspace(request)
    service.adapters:load(asked.lora_name, asked.lora_path)
    request:reply(200, adapter_reply(service))
  end,
}

routes["/unload_lora_adapter"] = {
  methods = { POST = true },
  error_body = adapter_reply,
  answer = function(service, request, asked)
    service.adapters:unload(asked.lora_name)
    request:reply(200, adapter_reply(service))
  end,
}

routes["/adapters/"] = {
  methods = { PUT = true },
  reads_body = true,
  answer = function(service, request)
    local name, file = request.path:match "^/adapters/([^/]*)(.*)$"
    service.adapters:receive(request, name, file)
    request:reply(200, { success = true })
  end,
}

routes["/abort_request"] = {
  methods = { POST = true },
  answer = function(service, request, asked)
    if asked.abort_all or asked.rid ~= "" then service:abort(asked.abort_all and "" or asked.rid) end
    request:reply(200)
  end,
}

routes["/flush_cache"] = {
  methods = { GET = true, POST = true },
  answer = function(service, request)
    if not service:flush() then return request:reply(400, "Not flushed: requests are running.\n") end
    request:reply(200, "Cache flushed.\n")
  end,
}

routes["/health"] = {
  methods = { GET = true, HEAD = true },
  answer = function(service, request) request:reply(service.is_stopping and 503 or 200) end,
}

routes["/health_generate"] = {
  methods = { GET = true },
  answer = function(service, request)
    service:follow(
      request,
      service:start(request, { { tokens = { 0 }, sampling = { n = 1, max_tokens = 1 } } })
    )
    request:reply(200)
  end,
}

routes["/get_model_info"] = {
  methods = { GET = true },
  answer = function(service, request)
    request:reply(200, {
      server = "qhost",
      version = system.version,
      model_path = service.model.name,
      tokenizer_path = service.tokenizer and service.model.name or json.null,
      is_generation = true,
      vocab_size = service.vocab_size,
      context_length = service.context,
      exact = service.model.exact,
    })
  end,
}

return { routes = routes }

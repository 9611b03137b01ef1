-- What each kind of server is asked, and how its replies are read. Checked against the sources of
-- SGLang 1.0.1 and vLLM 0.35.0; `qhost serve` speaks SGLang's API, with uploads and allowed ids.
local json = require "qhost.json"
local peft = require "qhost.model.peft"
local routes = require "qhost.rollout.routes"
local tables = require "qhost.tables"

local apis = {}

---A qhost.http.Request with a `path` in place of its address.
---@class qhost.rollout.Call
---@field path string
---@field is_admin? boolean it takes the admin's key
---@field [string] any

---A reply as the server gave it. Nothing in it has been checked yet.
---@class qhost.rollout.Reply
---@field tokens any
---@field logp any
---@field finish any
---@field detail? any why it ended
---@field prompt_length? any
---@field routes? any

---@class qhost.rollout.Api
---@field load fun(version: qhost.rollout.Version, pinned: boolean?): qhost.rollout.Call[] to make one after another
---@field unload fun(name: string): qhost.rollout.Call
---@field generate fun(request: qhost.rollout.Request, id: string): qhost.rollout.Call
---@field read fun(body: table): qhost.rollout.Reply
---@field gives_policy_logp fun(o: table, is_raw: boolean?): boolean whether its log-probs are those that qhost defines
---@field routes_layout? qhost.rollout.RoutesLayout
---@field may_be_raw? boolean whether its log-probs may ignore temperature and allowed ids
---@field misread? table<string, string[]> by model_type, the modules whose LoRA it ignores or applies wrongly
---@field load_hint? string
---@field routes_hint string

local SHARED_FOLDER = "read the adapter's folder (see rollout_folder=)"

---@param value any
---@return table value or an empty one, so that a missing part of a reply reads as nil
local function part(value) return type(value) == "table" and value or {} end

---Servers take only so many stops. The others are found in the reply.
---@param list any[]
---@param count integer
---@return any[]
local function first(list, count) return tables.slice(list, 1, math.min(#list, count)) end

---@param request qhost.rollout.Request
---@return table<string, any> sampling the fields that all kinds share. A missing one would take the server's default.
local function common_sampling(request)
  local o = request.options
  return {
    n = 1, -- more can make SGLang's unloading hang
    temperature = o.temperature,
    top_p = o.top_p,
    ignore_eos = o.ignore_eos,
    stop_token_ids = first(o.stop_ids, 128),
    skip_special_tokens = false,
  }
end

---@param request qhost.rollout.Request
---@param id string
---@return qhost.rollout.Call
local function native_generate(request, id)
  local o, sampling = request.options, common_sampling(request)
  sampling.max_new_tokens, sampling.sampling_seed = request.max_tokens, request.seed
  sampling.top_k = o.top_k > 0 and o.top_k or -1
  sampling.stop = #o.stop_strings > 0 and first(o.stop_strings, 4) or nil
  local body = {
    rid = id,
    input_ids = request.prompt,
    lora_path = request.version.name,
    sampling_params = sampling,
    return_logprob = true,
    return_routed_experts = o.wants_routes or nil,
  }
  return { path = "/generate", json = body }
end

---@param body table
---@return qhost.rollout.Reply
local function native_read(body)
  local meta, tokens, logp = part(body.meta_info), {}, {}
  for i, entry in ipairs(part(meta.output_token_logprobs)) do
    logp[i], tokens[i] = part(entry)[1] or false, part(entry)[2] or false
  end
  return {
    tokens = tokens,
    logp = logp,
    finish = part(meta.finish_reason).type,
    detail = part(meta.finish_reason).message,
    prompt_length = meta.prompt_tokens,
    routes = meta.routed_experts,
  }
end

---@param name string
---@return qhost.rollout.Call
local function native_unload(name) return { path = "/unload_lora_adapter", json = { lora_name = name } } end

---@type qhost.rollout.Api
apis.qhost = {
  load = function(version)
    local upload = "/adapters/" .. version.name
    return {
      { method = "PUT", path = upload .. peft.CONFIG, file = version.folder .. peft.CONFIG },
      { method = "PUT", path = upload .. peft.TENSORS, file = version.folder .. peft.TENSORS },
      { path = "/load_lora_adapter", json = { lora_name = version.name, lora_path = version.name } },
    }
  end,
  unload = native_unload,
  generate = function(request, id)
    local call = native_generate(request, id)
    call.json.sampling_params.allowed_token_ids = request.options.allowed
    return call
  end,
  read = native_read,
  gives_policy_logp = function() return true end,
  routes_hint = "qhost serve returns none; with exact=true it routes as the trainer does",
}

---SGLang can't restrict the vocabulary, but adds a bias before it takes log-probs. This one leaves the other
---ids no mass, and costs a 32-bit logit only about 1e-5.
local ALLOWED_BIAS = 100

local DELTA_NET_INPUTS = { "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a" }

---@type qhost.rollout.Api
apis.sglang = {
  load = function(version, pinned)
    local body = { lora_name = version.name, lora_path = version.folder, pinned = pinned }
    return { { path = "/load_lora_adapter", json = body, is_admin = true } }
  end,
  unload = function(name)
    local call = native_unload(name)
    call.is_admin = true
    return call
  end,
  generate = function(request, id)
    local o, call, bias = request.options, native_generate(request, id), {}
    for _, allowed in ipairs(o.allowed or {}) do
      bias[tostring(allowed)] = ALLOWED_BIAS * math.max(o.temperature, 1)
    end
    call.json.sampling_params.logit_bias = o.allowed and bias
    return call
  end,
  read = native_read,
  gives_policy_logp = function(o) return o.top_k ~= 1 or o.temperature == 1 end, -- a greedy batch is untempered
  misread = {
    -- It interleaves gate's and up's rows of B, but then gives the first half gate's A, and the second up's.
    gpt_oss = { "gate_proj", "up_proj" },
    -- It knows only other names for the first two, and none for the others.
    qwen3_5_text = DELTA_NET_INPUTS,
    qwen3_5_moe_text = DELTA_NET_INPUTS,
  },
  load_hint = "SGLang needs --enable-lora and --admin-api-key, and must " .. SHARED_FOLDER,
  routes_hint = "start SGLang with --enable-return-routed-experts",
}

local VLLM_LOWEST_TEMPERATURE = 0.01 -- it raises a lower one to this

---@type qhost.rollout.Api
apis.vllm = {
  load = function(version)
    local body = { lora_name = version.name, lora_path = version.folder }
    return { { path = "/v1/load_lora_adapter", json = body } }
  end,
  unload = function(name) return { path = "/v1/unload_lora_adapter", json = { lora_name = name } } end,
  generate = function(request, id)
    local o, body = request.options, common_sampling(request)
    body.request_id, body.model, body.prompt = id, request.version.name, request.prompt
    body.max_tokens, body.seed, body.top_k = request.max_tokens, request.seed, o.top_k
    body.stop, body.allowed_token_ids = first(o.stop_strings, 4), o.allowed
    body.min_p, body.repetition_penalty, body.presence_penalty, body.frequency_penalty = 0, 1, 0, 0
    body.logprobs, body.return_token_ids = 0, true
    body.return_tokens_as_token_ids = true -- or it needs a tokenizer, to name the tokens of the log-probs
    return { path = "/v1/completions", json = body }
  end,
  read = function(body)
    local choice = part(part(body.choices)[1])
    return {
      tokens = choice.token_ids,
      logp = part(choice.logprobs).token_logprobs,
      finish = choice.finish_reason,
      prompt_length = part(body.usage).prompt_tokens,
      routes = choice.routed_experts,
    }
  end,
  gives_policy_logp = function(o, is_raw)
    if is_raw then return o.temperature == 1 and not o.allowed end
    return o.top_k == 0 and o.top_p == 1 and o.temperature >= VLLM_LOWEST_TEMPERATURE
  end,
  routes_layout = routes.npy_layout,
  may_be_raw = true,
  -- Its sparse attention multiplies by the absorbed weights alone. Its dense MLA adds the LoRA.
  misread = { glm_moe_dsa = { "kv_b_proj" }, deepseek_v32 = { "kv_b_proj" } },
  load_hint = "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and must "
    .. SHARED_FOLDER
    .. ". If it expects `experts` as a module, add --enable-mixed-moe-lora-format",
  routes_hint = "start vLLM with --enable-return-routed-experts",
}

---@param body string
---@return table object an empty one if it isn't JSON
function apis.decode(body)
  local ok, value = pcall(json.decode, body)
  return ok and part(value) or {}
end

---What tells the kinds apart, in the order in which to ask. Each reads a successful reply.
---@type { path: string, kind: fun(body: table): string }[]
apis.PROBES = {
  {
    path = "/get_model_info",
    kind = function(body) return body.server == "qhost" and "qhost" or "sglang" end,
  },
  {
    path = "/v1/models",
    kind = function(body) return part(part(body.data)[1]).owned_by == "sglang" and "sglang" or "vllm" end,
  },
  { path = "/health_generate", kind = function() return "sglang" end },
}

---The message in an error's body, in any of the shapes that these servers use.
---@param body string
---@return string?
function apis.error_message(body)
  local object = apis.decode(body)
  local message = part(object.error).message or object.error or object.message or object.error_message
  return type(message) == "string" and message or nil
end

return apis

-- The parts of `qhost serve` that need no socket.
local engine = require "qhost.model.engine"
local fixtures = require "tests.lua.fixtures"
local inference = require "qhost.model.inference"
local json = require "qhost.json"
local reader = require "qhost.serve.reader"
local requests = require "qhost.serve.requests"
local t = require "tests.lua.testing"
local tokenizers = require "qhost.tokenizer"

local folder = t.folder()
tokenizers.write_byte_level(folder)
local tokenizer = tokenizers.load(folder)
math.randomseed(1)

local function pick(list) return list[math.random(#list)] end

t.test("a stream's pieces add up to the text, cut at its stop", function()
  local stops = { stop_ids = { 256 }, stop_strings = { "aab", "bé", "€€" } }
  for _ = 1, 2000 do
    local completion, pieces, wanted = { tokens = {} }, {}, nil
    local text = reader.new(completion, tokenizer, {}, stops)
    local source = ""
    for _ = 1, 12 do
      source = source .. pick { "a", "b", "é", "€", "\226", "\169" }
    end
    for i = 1, #source do
      completion.tokens[i], wanted = source:byte(i), nil
      local whole = tokenizer:decode(completion.tokens)
      for _, stop in ipairs(stops.stop_strings) do
        if whole:sub(-#stop) == stop then wanted = whole:sub(1, -#stop - 1) end
      end
      completion.finish = wanted and "stop" or i == #source and "length" or nil
      if completion.finish or math.random(3) > 1 then pieces[#pieces + 1] = text:read() end
      wanted = wanted or whole
      if completion.finish then break end
    end
    t.equal(table.concat(pieces), wanted)
  end
end)

local SAMPLING = '"n":2,"temperature":1,"top_k":3,"stop":["a"],"stop_token_ids":[1],"allowed_token_ids":[1,2]'
local BODIES = {
  ["/generate"] = '{"input_ids":[[1],[2]],"rid":["a","b"],"return_logprob":true,"logprob_start_len":0,'
    .. '"sampling_params":{"sampling_seed":1,"max_new_tokens":3,"logit_bias":{},'
    .. SAMPLING
    .. "}}",
  ["/v1/completions"] = '{"prompt":["a",[1]],"logprobs":1,"echo":true,"stream_options":{"include_usage":true},'
    .. SAMPLING
    .. "}",
  ["/v1/chat/completions"] = '{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]},'
    .. '{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f","arguments":"{}"}}]}],"seed":1,'
    .. '"response_format":{"type":"text"},"chat_template_kwargs":{"enable_thinking":true},'
    .. '"tools":[{"type":"function","function":{"name":"f","parameters":{"properties":{"a":{"type":"string"}}}}}],'
    .. '"tool_choice":{"function":{"name":"f"}},"reasoning_effort":"low"}',
  ["/load_lora_adapter"] = '{"lora_name":"a","lora_path":"a"}',
  ["/unload_lora_adapter"] = '{"lora_name":"a"}',
  ["/abort_request"] = '{"rid":"a"}',
}
-- stylua: ignore
local ODD_VALUES = {
  "null", "true", "false", "0", "-1", "1.5", "1e999", "1e30", "99999999999999999999", '""', '"a"',
  "[]", "{}", "[[]]", "[null]", '{"a":1}', '[1,"a"]',
}

---Marks one value, at any depth.
local function spoil(value)
  local keys = json.is_object(value) and json.keys(value) or nil
  local key = keys and pick(keys) or math.random(#value)
  if type(value[key]) == "table" and next(value[key]) and math.random(4) > 1 then return spoil(value[key]) end
  value[key] = "ODD"
end

t.test("a text gets the tokenizer's BOS, once", function()
  local with_start = tokenizers.load(folder)
  with_start.start_ids = { 257 }
  local function tokens(body)
    local served = { vocab_size = 261, context = 64, max_queue = 8, tokenizer = with_start }
    return requests.parse("/v1/completions", body, served).asks[1].tokens
  end
  t.equal(tokens '{"prompt":"a"}', { 257, 97 })
  t.equal(tokens '{"prompt":"<|system|>a"}', { 257, 97 })
  t.equal(tokens '{"prompt":"a","add_special_tokens":false}', { 97 })
  t.equal(tokens '{"prompt":[97]}', { 97 })
end)

t.test("a body with any odd value is refused, or is one that the engine takes", function()
  local model = require("qhost").load "builtin:glm-mini"
  local served, sampler =
    { vocab_size = 261, context = 640, max_queue = 8, tokenizer = tokenizer }, engine.new(model._handle)
  for _, path in ipairs(requests.paths) do
    assert(requests.parse(path, BODIES[path], served))
    for _ = 1, 1000 do
      local body = json.decode(BODIES[path])
      spoil(body)
      local asked, message = requests.parse(path, (json.encode(body):gsub('"ODD"', pick(ODD_VALUES))), served)
      assert(asked or type(message) == "string")
      for _, ask in ipairs(asked and asked.asks or {}) do
        ask.sampling.seed, ask.sampling.max_tokens =
          ask.sampling.seed or 0, math.max(ask.sampling.max_tokens, 1)
        sampler:abort(sampler:submit(nil, { ask.tokens }, inference.engine_options(model, ask.sampling)))
      end
    end
  end
end)

t.test("requests that join, leave and lose the cache draw what they would alone", function()
  local model, policy = fixtures.open("glm_moe_dsa", { exact = true })
  for round = 1, 4 do
    local sampler, started = engine.new(model._handle, round > 2), {}
    if round % 2 == 0 then sampler.handle:reserve { context = 80, n = 3, cache_tokens = 200 } end
    while #started < 24 or next(sampler.requests) do
      if #started < 24 and math.random(3) == 1 then
        local job =
          { owner = pick { model, policy }, prompt = fixtures.tokens(math.random(2), math.random(50)) }
        job.opts = {
          seed = #started,
          speculate = pick { "auto", "siblings", false },
          n = math.random(3),
          max_tokens = math.random(30),
          allowed = pick { { 3, 4, 9 }, false } or nil,
        }
        job.request = sampler:submit(
          job.owner == policy and policy._handle or nil,
          { job.prompt },
          inference.engine_options(model, job.opts)
        )
        started[#started + 1] = job
      end
      if #started > 0 and math.random(30) == 1 then sampler:abort(pick(started).request) end
      if math.random(30) == 1 then policy:score { { tokens = { 1, 2 } } } end
      sampler:advance(0)
    end
    for _, job in ipairs(started) do
      for i, alone in ipairs(job.owner:sample({ job.prompt }, job.opts)[1]) do
        local got = job.request.completions[i]
        local last = got.finish and #alone.tokens or #job.prompt + #got.tokens
        t.equal(got.tokens, { unpack(alone.tokens, #job.prompt + 1, last) })
        t.equal(got.logp, { unpack(alone.sample_logp, #job.prompt + 1, last) })
      end
    end
  end
end)

t.test("no adapter starves while others keep coming", function()
  local model, policy = fixtures.open "llama"
  local sampler, other = engine.new(model._handle), model:lora { rank = 1 }
  sampler.handle:reserve { context = 64, n = 1, cache_tokens = 4096 }
  local o = inference.engine_options(model, { seed = 1, max_tokens = 20, ignore_eos = true })
  local lone = sampler:submit(other._handle, { { 1 } }, o)
  for _ = 1, 120 do
    sampler:submit(nil, { { 1 } }, o)
    sampler:submit(policy._handle, { { 1 } }, o)
    sampler:advance(0)
  end
  t.equal(lone.unfinished, 0)
end)

t.finish()

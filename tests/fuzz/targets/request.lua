-- A request to `qhost serve`: its body, and its path.
local requests = require "qhost.serve.requests"
local tiny = require "tests.fuzz.tiny"

-- stylua: ignore
local SEEDS = {
  { { text = { "a", "é" }, rid = "r", return_logprob = { true, false }, logprob_start_len = 0, lora_path = "x",
      sampling_params = { n = 2, stop = { "b" }, max_new_tokens = 3, sampling_seed = 1 } }, "/generate" },
  { { input_ids = { 1, 2 }, stream = true, sampling_params = { allowed_token_ids = { 3 }, min_p = 0 } }, "/generate" },
  { { prompt = { { 1 }, "a" }, logprobs = 1, seed = "12345678901234567890", stop_token_ids = { 2 } }, "/v1/completions" },
  { { model = "x", stream_options = { include_usage = true }, chat_template_kwargs = { enable_thinking = false },
      response_format = { type = "text" }, messages = {
        { role = "developer", content = { { type = "text", text = "a" } } }, { role = "assistant", content = "b" },
      } }, "/v1/chat/completions" },
  { { lora_name = "a", lora_path = "b" }, "/load_lora_adapter" },
  { { lora_name = "a" }, "/unload_lora_adapter" },
  { { rid = "r", abort_all = false }, "/abort_request" },
}

return function(scratch)
  local served = { vocab_size = 261, context = 256, max_queue = 8, tokenizer = tiny.tokenizer(scratch) }
  local is_path = {}
  for _, path in ipairs(requests.paths) do
    is_path[path] = true
  end

  local function run(body, path)
    local asked, refusal = requests.parse(is_path[path] and path or "/generate", body, served)
    if not asked then error(refusal, 0) end
  end

  local words =
    [[text input_ids prompt messages sampling_params n temperature top_p top_k stop stop_token_ids seed rid
    allowed_token_ids ignore_eos max_tokens max_new_tokens max_completion_tokens logprobs top_logprobs top_logprobs_num
    logprob_start_len return_logprob logit_bias tools tool_calls modalities role content name reasoning_content user
    tool system add_generation_prompt variables documents eos_token metadata \u0000 \ud83d 1e999 -0 ]]
  return { run = run, seeds = SEEDS, words = words .. table.concat(requests.paths, " ") }
end

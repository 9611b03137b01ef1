-- GRPO on all of GLM-5.2, on one node of 8 H200s or B200s. On H100s, add shared_outer=true moments=bf16.
-- The model thinks before it answers; for short answers, add
-- template_variables=enable_thinking=false max_tokens=2048.
--
--   qhost plan nvidia/GLM-5.2-NVFP4 --ranks 8 --gpu-memory 139
--   qhost --ranks 8 recipes/glm52_744b.lua data=questions.jsonl
local q = require "qhost"

q.based_on("grpo_text.lua", {
  model = "nvidia/GLM-5.2-NVFP4",
  out = "runs/glm52_744b",
  steps = 200,
  save_every = 50, -- a checkpoint of 30 billion parameters with their moments is 360 GB
  keep_checkpoints = 2, -- and the best
  eval_every = 50,
  groups = 8,
  group_size = 16,
  max_length = 512,
  -- DAPO's budget for reasoning: 16,384 tokens are free
  max_tokens = q.setting(20480, { type = "integer", min = 1, was = 1536 }),
  overlong = q.setting(0.2, { min = 0, max = 1, was = 0 }),
  lr = 1e-5,
  adam_beta2 = 0.98,
  weight_decay = 0.1,
})

-- Granite 3.1 1B-A400M learns GSM8K in NVFP4, with a LoRA on every expert, on one GPU.
--
--   qhost recipes/gsm8k.lua
--   qhost recipes/gsm8k.lua data=train.jsonl     without Python's `datasets`, from the file as published
local q = require "qhost"

q.based_on("grpo_text.lua", {
  model = "ibm-granite/granite-3.1-1b-a400m-instruct",
  quantize = "nvfp4",
  rank = 16,
  data = "openai/gsm8k:main:train",
  held_out = 500,
  system = "Solve the problem step by step, and give the final answer in \\boxed{}.",
  groups = 128,
  group_size = 8,
  max_rounds = 1,
  max_tokens = 384,
  minibatches = 4,
  lr = 1.5e-4,
  lr_scale = "piecewise:1=0.3,3=1,12=1,24=0.1",
  adam_beta2 = 0.95,
  out = "runs/gsm8k",
  steps = 24,
  save_every = 0,
  eval_every = 8,
  eval_samples = 2,
})

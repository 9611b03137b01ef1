-- Every part of an adapter reaches the sampler. tests/python/test_rollout_serve.py runs this with rollout= too.
local fixtures = require "tests.lua.fixtures"
local q = require "qhost"
local t = require "tests.lua.testing"

q.config {}
local model = q.load("tests/cases/glm_everything/model", { exact = true })
local prompt = fixtures.tokens(1, 9)

-- How far the sampler's log-probs are from the base's, in prefill and in decoding. They must be the trainer's.
local function shifts(targets, lr)
  local policy = model:lora { rank = 2, targets = targets }
  policy:backward(fixtures.batch { 12 }, fixtures.cross_entropy)
  policy:step { lr = lr }
  local group = policy:sample({ prompt }, { n = 2, max_tokens = 4, ignore_eos = true })[1]
  local trained, base, prefill, decoding = policy:score(group), model:score(group), 0, 0
  for i, s in ipairs(group) do
    t.equal({ unpack(s.sample_logp, #prompt + 1) }, { unpack(trained[i].logp, #prompt + 1) })
    prefill = math.max(prefill, math.abs(s.sample_logp[#prompt + 1] - base[i].logp[#prompt + 1]))
    decoding = math.max(decoding, math.abs(s.sample_logp[#s.tokens] - base[i].logp[#s.tokens]))
  end
  policy:close()
  return prefill, decoding
end

t.test(
  "pitfall 5: a change below the base's rounding step moves the sampler and the trainer equally",
  function()
    -- The weights move by about 1e-5 at most. Near their typical 0.1, bf16's step is 5e-4, and NVFP4's far more.
    local prefill, decoding = shifts("all", 1e-5)
    if model.device == "cpu" then assert(prefill > 1e-6 and decoding > 1e-6 and decoding < 1e-2) end
  end
)

for target in
  ("q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj gate_proj up_proj down_proj"):gmatch "%S+"
do
  t.test(
    "pitfall 7: " .. target .. " alone changes prefill and decoding, which agree with the trainer",
    function()
      local prefill, decoding = shifts({ target }, 0.1)
      assert(prefill > 1e-3 and decoding > 1e-3)
    end
  )
end

t.finish()

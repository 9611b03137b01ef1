-- What the tests of models and policies share.
local q = require "qhost"
local t = require "tests.lua.testing"

local fixtures = {}

-- Outside exact mode, a GPU rounds by the size of the batch.
function fixtures.tolerance(model) return model.exact and 0 or 0.08 end

function fixtures.open(case, opts)
  local model = q.load("tests/cases/" .. case .. "/model", opts)
  assert(
    model.device == "cuda" or not os.getenv "QHOST_REQUIRE_GPU",
    "QHOST_REQUIRE_GPU is set, but no GPU opened"
  )
  return model, model:lora { from = "tests/cases/" .. case .. "/adapter" }
end

function fixtures.tokens(seed, count)
  local rng, tokens = q.random.new(seed), {}
  for i = 1, count do
    tokens[i] = rng:integer(2, 60)
  end
  return tokens
end

function fixtures.batch(lengths)
  local batch = {}
  for i, length in ipairs(lengths) do
    batch[i] = { tokens = fixtures.tokens(i, length) }
  end
  return batch
end

function fixtures.cross_entropy(v) return -v.logp:sum() / v.total_tokens end

-- The policy's masters, in the order of their file.
function fixtures.masters(policy)
  local folder = t.folder()
  policy:save(folder, { dtype = "f32" })
  local bytes, ffi = t.read(folder .. "/adapter_model.safetensors"), require "ffi"
  local start = 8 + tonumber(ffi.cast("const uint64_t *", bytes)[0])
  local floats, values = ffi.cast("const float *", ffi.cast("const char *", bytes) + start), {}
  for i = 1, (#bytes - start) / 4 do
    values[i] = floats[i - 1]
  end
  return values
end

-- A sequence's text, with each trained stretch between « and ».
function fixtures.show_mask(tokenizer, sequence)
  assert(#sequence.mask == #sequence.tokens, "the mask lines up with the tokens")
  local parts = {}
  for i, id in ipairs(sequence.tokens) do
    local starts = sequence.mask[i] == 1 and sequence.mask[i - 1] ~= 1
    local ends = sequence.mask[i] == 1 and sequence.mask[i + 1] ~= 1
    parts[i] = (starts and "«" or "") .. tokenizer:decode { id } .. (ends and "»" or "")
  end
  return table.concat(parts)
end

return fixtures

-- A model's weights: a header, its data and an index. They are fingerprinted and loaded.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local model = require "qhost.model"
local tiny = require "tests.fuzz.tiny"

return function(scratch)
  local weights, seeds = scratch .. "/model.safetensors", {}
  for i, quantized in ipairs { {}, { 6, 7, 8 } } do
    tiny.write_model(scratch, quantized)
    seeds[i] = { tiny.split_tensors(weights) }
  end
  seeds[3] = { seeds[2][1], seeds[2][2], { weight_map = { a = "shard", b = "shard", c = "other" } } }
  seeds[4] = { tiny.join_tensors(unpack(seeds[2])) }
  tiny.place(scratch .. "/other", tiny.join_tensors('{"__metadata__":{"format":"pt"}}', ""))

  local function run(header, data, index)
    os.remove(weights)
    tiny.place(index and scratch .. "/shard" or weights, tiny.join_tensors(header, data))
    tiny.place(weights .. ".index.json", index)
    files.fingerprint_model(scratch)
    tiny.using(
      declare(scratch),
      function(handle) handle:load(scratch, { 2, 3 }, model.placement(nil, "cpu")) end
    )
  end

  local words =
    [[dtype shape data_offsets __metadata__ weight_map shard other BOOL U8 I8 F8_E4M3 F16 BF16 F32 F64 I64
    lm_head.weight model.layers.1.x model.layers.0.mlp.up_proj.input_scale model.layers.0.mlp.up_proj.weight_packed
    _packed _global_scale .weight_scale .weight_scale_2 .bias .k_scale \u0000]]
  return { run = run, seeds = seeds, words = words }
end

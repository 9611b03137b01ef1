-- Family files, faulty ones above all, and what a checkpoint's configs say of its formats.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local fixtures = require "tests.lua.fixtures"
local json = require "qhost.json"
local model_module = require "qhost.model"
local modules = require "qhost.model.modules"
local native = require "qhost.native.model"
local q = require "qhost"
local quantization = require "qhost.model.quantization"
local t = require "tests.lua.testing"
local tiny = require "tests.fuzz.tiny"

local path = t.folder() .. "/own.lua"
local BATCH = { { tokens = fixtures.tokens(1, 30) } }

local function load_with(text, case)
  return q.load(("tests/cases/%s/model"):format(case or "glm4_moe"), { family = t.write(path, text) })
end

-- A family that changes `m`, the description of a stock one.
local function changed(code, stock)
  return ("return function(c) local m = require 'qhost.families.%s'(c) %s return m end"):format(
    stock or "glm4_moe",
    code
  )
end

t.test("a copy of a stock family gives its results, however an editor saved it", function()
  local text, want =
    t.read "lua/qhost/families/glm4_moe.lua", q.load("tests/cases/glm4_moe/model"):score(BATCH)
  t.equal(load_with(text):score(BATCH), want)
  t.equal(load_with("\xEF\xBB\xBF" .. text:gsub("\n", "\r\n")):score(BATCH), want)
  assert(load_with(changed "m.rope.dim = 16"):score(BATCH)[1].logp[30] ~= want[1].logp[30])
end)

t.test("a norm's offset is added to its stored gain", function()
  local function seeded_model(norm)
    local folder = t.folder()
    files.write(folder .. "/config.json", t.read "tests/cases/llama/model/config.json")
    declare(folder, { family = t.write(path, changed("m.norm = " .. norm, "llama")) }):export(
      1,
      {},
      folder,
      2 ^ 30
    )
    return folder
  end
  local ones, zeros = seeded_model "'model.norm'", seeded_model "{ name = 'model.norm', offset = 1 }"
  t.equal(q.load(zeros, { family = path }):score(BATCH), q.load(ones):score(BATCH))
  t.near(q.load(zeros):score(BATCH)[1].logp[2], -math.log(67), 1e-5)
end)

for text, message in pairs {
  ["return function("] = "own.lua:1:",
  ["\27LJ\2"] = "own.lua",
  [""] = "must return a function of the config, but this one returns nil",
  ["return function() end"] = "must return a table, but this one returns nil",
  ["return function(c) return c.absent.field end"] = "own.lua:1: attempt to index field 'absent'",
  ["return function(c) return { c:integer 'n_embd' } end"] = "n_embd is missing",
  ["return function() error { 1 } end"] = "with the family",
  ["return function() return { 1, 2 } end"] = "a table with named fields",
  [changed "require('qhost.family').decoder(c, m.rope, function() return nil, {} end)"] = "must be tables, got nil",
  [changed "require('qhost.family').mla(c)"] = "MLA without it isn't supported",
  [changed "m.blocks = {}"] = "blocks must list 1 to 4096 blocks",
  [changed "m.blocks[2] = nil"] = "must be a list",
  [changed "m.blocks[2] = 'mlp'"] = "block 2: it must be a table",
  [changed "m.blocks[2].kind = 'conv'"] = "block 2: unknown kind 'conv'; the kinds are gqa, mla, delta_net, mlp, moe",
  [changed "m.blocks[3].qnorm = 'x'"] = "block 3: unknown field 'qnorm'",
  [changed "m.blocks[1].q_proj.baias = true"] = "block 1: unknown field 'baias'",
  [changed "m.logit_scaling = 2"] = "unknown field 'logit_scaling'",
  [changed "m.logits_scaling = 0 / 0"] = "logits_scaling isn't a finite number",
  [changed "m.blocks[1].self = m"] = "contains itself",
  [changed "m.norm = print"] = "can't encode a function",
  [changed "m.blocks[1].head_dim = 4"] = "block 1: head_dim must be an integer from 8",
  [changed "m.blocks[1].head_dim = 32"] = "q_proj.weight has shape [64, 48], expected [128, 48]",
  [changed "m.blocks[1].num_key_value_heads = 3"] = "must be a multiple of num_key_value_heads (3)",
  [changed "m.blocks[1].o_proj = 'self_attn.out'"] = "self_attn.out.weight is missing",
  [changed "m.blocks[1].o_proj = 'a b'"] = "o_proj must be a dotted name",
  [changed "m.blocks[1].q_norm = nil"] = "q_norm.weight has no place",
  [changed "m.blocks[5] = m.blocks[1]"] = "model.layers.0.self_attn.q_proj.weight is declared twice",
  [changed "m.blocks[5] = m.blocks[4]"] = "layer 1 has a mixture of experts already",
  [changed "m.blocks[4].experts.up_proj.bias = true"] = "up_proj can't have a bias",
  [changed "m.blocks[1].sliding_window = 0"] = "sliding_window must be an integer from 1",
  [changed "m.blocks[4].num_experts_per_tok = 5"] = "num_experts_per_tok must be an integer from 1 to 4",
} do
  t.test("a faulty family is refused: " .. message, function() t.raises(message, load_with, text) end)
end

t.test("a sliding window beside recurrent blocks is refused", function()
  local text = changed("m.blocks[3].sliding_window = 8", "qwen3_5_text")
  t.raises("a sliding window isn't supported beside recurrent blocks", load_with, text, "qwen3_5")
end)

t.test(
  "a family file that isn't there is named",
  function() t.raises("absent.lua", q.load, "builtin:glm-mini", { family = "absent.lua" }) end
)

-- Calls `visit(holder, key)` for each value at any depth.
local function walk(holder, visit)
  for _, key in ipairs(require("qhost.tables").sorted_keys(holder)) do
    visit(holder, key)
    if type(holder[key]) == "table" then walk(holder[key], visit) end
  end
end

local function train_and_sample(handle)
  handle:load(1, {}, model_module.placement(nil, "cpu"))
  local policy = model_module.wrap(handle, "seeded", "."):lora { rank = 1, targets = "all" }
  policy:backward({ { tokens = { 0, 0, 0 } } }, fixtures.cross_entropy)
  policy:sample({ { 0 } }, { max_tokens = 2 })
  policy:close()
end

for _, case in ipairs { "glm_mixed", "granitemoe", "gpt_oss" } do
  t.test(case .. ": with any one field changed, a description is refused or runs", function()
    local _, declared = declare(("tests/cases/%s/model"):format(case))
    local description, refused, ran = json.decode(json.encode(declared.description)), 0, 0
    description.max_position_embeddings = nil
    walk(description, function(holder, key)
      local good = holder[key]
      for _, wrong in ipairs { json.null, -1, 1, 3, 2 ^ 31, "", {}, not good } do
        holder[key] = wrong
        local is_declared, handle = pcall(native.declare, json.encode(description))
        if is_declared then tiny.using(handle, train_and_sample) end
        refused, ran = refused + (is_declared and 0 or 1), ran + (is_declared and 1 or 0)
      end
      holder[key] = good
    end)
    assert(refused > 500 and ran > 50, refused .. " refused, and " .. ran .. " ran")
  end)
end

t.test("forced selections replace the indexers' own", function()
  local model, first_keys = fixtures.open "glm_mixed", {}
  local own = model:score(BATCH)[1].logp
  for i = 0, 2 * 30 * 24 - 1 do
    first_keys[i + 1] = math.min(i % 24, math.floor(i / 24) % 30)
  end
  require("qhost.native.stand_in").force_selections(model._handle, first_keys, 30, 24)
  local forced = model:score(BATCH)[1].logp
  t.equal(forced[25], own[25]) -- until then a row attends to every key
  assert(forced[30] ~= own[30])
end)

-- The dtype of each tensor of codes or values, by its module's name.
local function stored_dtypes(folder)
  local dtypes = {}
  for _, file in ipairs(files.list(folder)) do
    for name, tensor in
      pairs(file:find "%.safetensors$" and json.decode((tiny.split_tensors(folder .. "/" .. file))) or {})
    do
      dtypes[name:match "(.*)%.weight$" or name:match "(.*)%.weight_packed$" or name] = tensor.dtype
    end
  end
  return dtypes
end

for _, case in ipairs(files.list "tests/cases") do
  t.test(case .. ": the configs foretell which modules are NVFP4", function()
    local folder = ("tests/cases/%s/model"):format(case)
    local handle, declared = declare(folder)
    local dtypes, stored = stored_dtypes(folder), {}
    for number, module in ipairs(handle:modules()) do
      local dtype = dtypes[modules.full_name(module, 0)] or dtypes[module.parent .. "down_proj_blocks"]
      if dtype == "U8" then stored[#stored + 1] = number end
    end
    t.equal(quantization.nvfp4_modules(declared.quantization, handle:modules(), {}), stored)
  end)
end

t.test("compressed-tensors' groups may mix formats, and choose by expressions", function()
  local function group(bits, target)
    return { targets = { target }, weights = { type = "float", num_bits = bits } }
  end
  local given = {
    quant_method = "compressed-tensors",
    format = "mixed-precision",
    config_groups = { a = group(4, [[re:.*experts\.\d+\.(gate|up)_proj$]]), b = group(8, "Linear") },
    ignore = { "model.layers.1.mlp" },
  }
  local stored = quantization.read(nil, require("qhost.model.config").new { quantization_config = given })
  t.equal(stored.format_of("model.layers.0.mlp.experts.0.up_proj", true), "nvfp4")
  t.equal(stored.format_of("model.layers.0.mlp.experts.0.down_proj", true), "fp8")
  t.equal(stored.format_of("model.layers.1.mlp.experts.0.up_proj", true), nil)
end)

t.finish()

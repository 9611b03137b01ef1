-- The limits of docs/models.md on a model's files, each at its edge. Other tests have those of data sets, templates,
-- checkpoints and the server.
local declare = require "qhost.model.declare"
local files = require "qhost.files"
local json = require "qhost.json"
local plan = require "qhost.plan"
local q = require "qhost"
local t = require "tests.lua.testing"
local tiny = require "tests.fuzz.tiny"
local tokenizer = require "qhost.tokenizer"

local function new_model() return tiny.write_model(t.folder()) end
local function load(folder) return q.load(folder):close() end

local function edit(path, change)
  local content = json.read(path)
  change(content)
  json.write(path, content)
end

-- A file that takes no room on the disk.
local function write_sparse(path, start, size)
  local file = assert(io.open(path, "wb"))
  assert(file:write(start) and file:seek("set", size - 1) and file:write "\0" and file:close())
end

t.test("an index and headers of GLM-5.2's 232,385 tensors load", function()
  local folder, SHARDS, EACH = new_model(), 5, 46477
  files.rename(folder .. "/model.safetensors", folder .. "/0")
  local index = { '"model.norm.weight":"0"' }
  for shard = 1, SHARDS do
    local entries = {}
    for i = 1, EACH do -- draft layers, which are indexed and checked but not read
      local name = ('"model.layers.%d.mlp.experts.%d.down_proj.weight_scale_2":'):format(shard, i)
      entries[i] = ('%s{"dtype":"F32","shape":[],"data_offsets":[%d,%d]}'):format(name, 4 * i - 4, 4 * i)
      index[#index + 1] = ('%s"%d"'):format(name, shard)
    end
    local header = "{" .. table.concat(entries, ",") .. "}"
    t.write(folder .. "/" .. shard, tiny.join_tensors(header, ("\0"):rep(4 * EACH)))
  end
  t.write(folder .. "/model.safetensors.index.json", '{"weight_map":{' .. table.concat(index, ",") .. "}}")
  load(folder)
  t.write(folder .. "/5", t.read(folder .. "/5"):sub(1, -2))
  t.raises("experts.46477.down_proj.weight_scale_2: its data ends past the end", load, folder)
end)

t.test("a tensor's shape and offsets can't overflow, overlap or pass the file's end", function()
  local folder = new_model()
  local path = folder .. "/model.safetensors"
  local header, data = tiny.split_tensors(path)
  local function load_with(shape, first, last)
    local entry = '{"model.layers.1.x":{"dtype":"U8","shape":[%s],"data_offsets":[%.0f,%.0f]},'
    t.write(
      path,
      tiny.join_tensors(entry:format(shape, #data + first, #data + last) .. header:sub(2), data .. "ab")
    )
    load(folder)
  end
  load_with("1,1,1,1,1,1,1,2", 0, 2)
  load_with("0,9007199254740992", -1, -1)
  t.raises("at most 8 dimensions", load_with, "1,1,1,1,1,1,1,1,2", 0, 2)
  t.raises("its shape needs 18446744073709551616 bytes", load_with, "4294967296,4294967296", 0, 0)
  t.raises("and model.layers.1.x overlap", load_with, "2", -1, 1)
  t.raises("past the end of the file", load_with, "3", 0, 3)
  for _, shape in ipairs { "-1", "0.5", "0,1e16" } do
    t.raises("needs a valid", load_with, shape, 0, 0)
  end
  t.raises("needs a valid", load_with, "0", 1, 0)
  t.raises("needs a valid", load_with, "0", 2 ^ 63, 2 ^ 63)
end)

t.test("a header takes up to 100 MB", function()
  local folder = new_model()
  t.write(folder .. "/model.safetensors", "\0\225\245\5\0\0\0\0{}")
  t.raises("cut short", load, folder)
  t.write(folder .. "/model.safetensors", "\1\225\245\5\0\0\0\0{}")
  t.raises("its header would take 100000001 bytes", load, folder)
end)

t.test("a shard's name can't leave the folder", function()
  local outer = new_model()
  local folder = tiny.write_model(outer .. "/inner")
  files.remove(folder .. "/model.safetensors")
  for _, name in ipairs { "../model.safetensors", outer .. "/model.safetensors", "./../model.safetensors" } do
    json.write(folder .. "/model.safetensors.index.json", { weight_map = { a = name } })
    t.raises("names a shard outside it", load, folder)
  end
end)

t.test("JSON nests 1,000 deep and has 2^24 values, whoever reads it", function()
  local function nested(depth) return ("["):rep(depth) .. '"\\"[[,"' .. ("]"):rep(depth) end
  t.equal(#json.decode(nested(1000)), 1)
  t.raises("not valid JSON", json.decode, "[x" .. (","):rep(2 ^ 24 - 2))
  for message, text in pairs {
    ["nested over 1000 deep"] = nested(1001),
    ["over 16777216 values"] = "[x" .. (","):rep(2 ^ 24 - 1),
  } do
    t.raises(message, json.decode, text)
    local folder = new_model()
    t.write(folder .. "/model.safetensors", tiny.join_tensors(text, ""))
    t.raises(message, load, folder)
    t.write(folder .. "/config.json", text)
    t.raises(message, load, folder)
  end
end)

t.test("a model's file that is too large isn't read, and a pipe isn't waited for", function()
  for name, limit in pairs {
    ["config.json"] = 2 ^ 28,
    ["generation_config.json"] = 2 ^ 28,
    ["tokenizer.json"] = 2 ^ 28,
    ["tokenizer_config.json"] = 2 ^ 28,
    ["chat_template.jinja"] = 2 ^ 25,
  } do
    local folder = new_model()
    local path = folder .. "/" .. name
    tokenizer.write_byte_level(folder)
    write_sparse(path, "{", limit + 1)
    t.raises(("%s: it is over the limit of %d bytes"):format(name, limit), load, folder)
    files.remove(path)
    t.equal(os.execute(("mkfifo '%s'"):format(path)), 0)
    if name:find "json" then
      t.raises("not valid JSON", load, folder)
    else
      load(folder)
    end
  end
  local path = t.write(t.folder() .. "/a", ("a"):rep(5000))
  t.equal(#files.read(path, 5000), 5000)
  t.raises("over the limit", files.read, path, 4999)
  t.raises("over the limit", files.read, "/dev/zero", 5000)
end)

t.test("each size in a config has a limit", function()
  local folder = t.folder()
  local function declare_with(field, value)
    local config = json.read "tests/cases/glm_moe_dsa/model/config.json"
    config.indexer_types, config.mlp_layer_types, config.n_group, config.topk_group = nil, nil, 1, 1
    config[field] = value
    json.write(folder .. "/config.json", config)
    declare(folder):close()
  end
  for limit, fields in pairs {
    [2 ^ 24] = { "max_position_embeddings" },
    [2 ^ 20] = { "vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank" },
    [2 ^ 14] = { "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_head_dim" },
    [1024] = { "num_hidden_layers", "num_attention_heads", "n_routed_experts", "index_n_heads" },
    [64] = { "n_shared_experts" },
  } do
    for _, field in ipairs(fields) do
      declare_with(field, limit)
      t.raises(field .. " must be an integer from", declare_with, field, limit + 1)
    end
  end
end)

t.test("a config's sizes are checked against the files before anything is allocated", function()
  local folder = new_model()
  edit(folder .. "/config.json", function(config)
    config.vocab_size, config.hidden_size = 2 ^ 20, 2 ^ 20
  end)
  t.raises("has shape [4, 16], expected [1048576, 1048576]", load, folder)
end)

t.test("a config's lists and patterns take bounded work", function()
  local folder, quantized = new_model(), t.folder() .. "/out"
  tokenizer.write_byte_level(folder)
  edit(folder .. "/config.json", function(config)
    config.num_nextn_predict_layers, config.head_dim, config.eos_token_id = 1e15, 2, {}
    for i = 1, 1e4 do
      config.eos_token_id[i] = i
    end
  end)
  t.equal(#q.load(folder).tokenizer.stop_ids, 1e4)
  require("qhost.model").quantize(folder, quantized, {})
  edit(quantized .. "/config.json", function(config)
    config.head_dim, config.quantization_config.ignore = 16, { ("*"):rep(99) .. "?", "*self_attn*" }
  end)
  plan.show(quantized, { json = true }, q.config(plan.SETTINGS))
end)

t.test("a sequence has up to max_position_embeddings tokens, and an adapter's rank is up to 4,096", function()
  local folder = new_model()
  edit(folder .. "/config.json", function(config) config.max_position_embeddings = 3 end)
  local model = q.load(folder)
  t.equal(#model:score({ { tokens = { 1, 2, 3 } } })[1].logp, 3)
  t.raises("from 1 to 3", model.score, model, { { tokens = { 1, 2, 3, 1 } } })
  t.equal(#model:sample({ { 1, 2 } }, { max_tokens = 9 })[1][1].tokens, 3)
  t.raises("from 1 to 2", model.sample, model, { { 1, 2, 3 } })
  model:lora({ rank = 4096, targets = "q_proj" }):close()
  t.raises("rank must be an integer from 1 to 4096", model.lora, model, { rank = 4097 })
end)

t.test("an adapter's patterns have up to 1,000 regular expressions", function()
  local model, folder = q.load(new_model()), t.folder()
  model:lora({ rank = 1 }):save(folder)
  local function load_with(count)
    edit(folder .. "/adapter_config.json", function(config)
      config.rank_pattern = {}
      for i = 1, count do
        config.rank_pattern["x+" .. i] = 2
      end
    end)
    model:lora({ from = folder }):close()
  end
  load_with(1000)
  t.raises("over 1000 regular expressions", load_with, 1001)
end)

local function load_tokenizer(change)
  local folder = t.folder()
  tokenizer.write_byte_level(folder)
  edit(folder .. "/tokenizer.json", change)
  return tokenizer.load(folder)
end

t.test("a tokenizer's ids and added tokens have limits", function()
  local function with_id(id)
    return load_tokenizer(function(file) file.model.vocab.a = id end)
  end
  t.equal(with_id(2 ^ 21 - 1):encode "a", { 2 ^ 21 - 1 })
  t.raises("must be an integer from 0 to 2097151", with_id, 2 ^ 21)
  local function with_added(count, size)
    return load_tokenizer(function(file)
      file.added_tokens = {}
      for i = 1, count do
        file.added_tokens[i] = { content = ("a"):rep(size) }
      end
    end)
  end
  t.equal(with_added(8192, 1024):encode(("a"):rep(1024)), { 256 })
  t.raises("1 to 1024 bytes", with_added, 1, 1025)
  t.raises("total over 8388608 bytes", with_added, 8193, 1024)
  local bytes = with_id(97)
  t.raises("the limit is 67108864", bytes.encode, bytes, ("a"):rep(2 ^ 26 + 1))
end)

t.test(
  "a tokenizer has up to 32 steps, and a slow pattern is stopped however little it backtracks",
  function()
    local function with_splits(count, pattern)
      return load_tokenizer(function(file)
        local steps = { [count + 1] = file.pre_tokenizer }
        for i = 1, count do
          steps[i] = { type = "Split", behavior = "Isolated", pattern = { Regex = pattern } }
        end
        file.pre_tokenizer = { type = "Sequence", pretokenizers = steps }
      end)
    end
    t.equal(with_splits(31, "a"):encode "ab", { 97, 98 })
    t.raises("more than 32 steps", with_splits, 32, "a")
    local slow = with_splits(1, ("(?=a*+)"):rep(200) .. "[bc]|a\\d")
    t.raises("backtracks too much", slow.encode, slow, ("a"):rep(3e4))
  end
)

t.finish()

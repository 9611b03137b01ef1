-- What the targets and limits_test.lua share: about the smallest model there is, and safetensors files as parts.
local declare = require "qhost.model.declare"
local ffi = require "ffi"
local files = require "qhost.files"
local json = require "qhost.json"
local t = require "tests.lua.testing"
local tokenizer = require "qhost.tokenizer"

local tiny = {}

tiny.CONFIG = {
  model_type = "llama",
  vocab_size = 4,
  hidden_size = 16,
  intermediate_size = 16,
  num_hidden_layers = 1,
  num_attention_heads = 1,
  head_dim = 2,
  tie_word_embeddings = true,
}

-- Writes the model's folder. `quantized` lists modules by number.
function tiny.write_model(folder, quantized)
  files.make_folder(folder)
  json.write(folder .. "/config.json", tiny.CONFIG)
  local handle = declare(folder)
  handle:export(1, quantized or {}, folder, 2 ^ 30)
  handle:close()
  return folder
end

function tiny.tokenizer(folder) return tokenizer.load(folder, tokenizer.write_byte_level(folder).stop_ids) end

-- Writes a part as a file. There is no file for a part that is missing or empty.
function tiny.place(path, part)
  os.remove(path)
  if part and part ~= "" then t.write(path, part) end
end

-- A safetensors file as two parts: its header and its data.
function tiny.split_tensors(path)
  local bytes = t.read(path)
  local size = tonumber(ffi.cast("const uint64_t *", bytes)[0])
  return bytes:sub(9, 8 + size), bytes:sub(9 + size)
end

-- Without `data`, the header is the whole file, its length included.
function tiny.join_tensors(header, data)
  if not data then return header end
  return ffi.string(ffi.new("uint64_t[1]", #header), 8) .. header .. data
end

-- Closes the handle whatever `body` does, since the collector doesn't see the memory behind it.
function tiny.using(handle, body)
  local ok, raised = pcall(body, handle)
  handle:close()
  if not ok then error(raised, 0) end
end

return tiny

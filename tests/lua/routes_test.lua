-- Replaying routes. tests/python/test_replay.py holds other routes against transformers.
local fixtures = require "tests.lua.fixtures"
local ffi = require "ffi"
local json = require "qhost.json"
local q = require "qhost"
local server_routes = require "qhost.rollout.routes"
local t = require "tests.lua.testing"

ffi.cdef "int EVP_EncodeBlock(char *text, const char *bytes, int size);"

local CASE = "tests/replay_case"
local model = q.load(CASE .. "/model")
local expected = json.read(CASE .. "/expected.json").batch

local function open() return model:lora { from = CASE .. "/adapter" } end

local function pack(layers)
  local bytes = {}
  for _, experts in ipairs(layers) do
    for _, expert in ipairs(experts) do
      bytes[#bytes + 1] = string.char(expert, 0)
    end
  end
  return table.concat(bytes)
end

local function batch_with(field)
  local batch = {}
  for i, item in ipairs(expected) do
    batch[i] = { tokens = item.tokens, mask = item.mask, routes = item[field] and {} }
    for token, route in ipairs(item[field] or {}) do
      batch[i].routes[token] = route and pack(route)
    end
  end
  return batch
end

local function stepped(batch)
  local policy = open()
  policy:backward(batch, fixtures.cross_entropy)
  policy:step { optimizer = "sgd", lr = 1 }
  return fixtures.masters(policy)
end

if model.device == "cpu" then -- rounding flips a GPU's own picks
  t.test("replaying the model's own routes changes nothing", function()
    t.equal(open():score(batch_with "own_routes"), open():score(batch_with "none"))
    t.equal(stepped(batch_with "own_routes"), stepped(batch_with "none"))
  end)
end

t.test("sequences with equal tokens and different routes share no rows", function()
  local policy, batch = open(), {}
  for i, field in ipairs { "routes", "none", "own_routes", "routes" } do
    batch[i] = batch_with(field)[6]
  end
  batch[4].routes[30] = batch[3].routes[31]
  for i, score in ipairs(policy:score(batch)) do
    t.near(score, policy:score({ batch[i] })[1], fixtures.tolerance(model))
  end
end)

t.test(
  "the base keeps to its own routes",
  function() t.equal(model:score(batch_with "routes"), model:score(batch_with "none")) end
)

t.test("bad routes are named", function()
  local policy = open()
  local function score(routes) policy:score { { tokens = { 3, 4 }, routes = routes } } end
  t.raises("sequence 1: routes must be a list", score, "x")
  t.raises("routes[2] must be false or a string of 12 bytes", score, { false, "short" })
  t.raises("routes[1]: layer 2 has experts 0 to 3, not 4", score, { pack { { 9, 9 }, { 0, 1 }, { 0, 4 } } })
  t.raises("routes[1]: layer 1 has expert 2 twice", score, { pack { { 0, 0 }, { 2, 2 }, { 0, 1 } } })
  local _, dense = fixtures.open "llama"
  t.raises("the model has no experts", dense.score, dense, { { tokens = { 3 }, routes = {} } })
end)

local function base64(bytes)
  local text = ffi.new("char[?]", 2 * #bytes + 4)
  return ffi.string(text, ffi.C.EVP_EncodeBlock(text, bytes, #bytes))
end

t.test("a server's routes are read wherever they fall in base64's groups of three", function()
  local folder, config = t.folder(), json.read(CASE .. "/model/config.json")
  config.num_hidden_layers, config.indexer_types[4], config.mlp_layer_types = 4, "shared", nil
  json.write(folder .. "/config.json", config)
  local shape, wanted = require "qhost.model.declare"(folder), {}
  for token = 1, 4 do
    wanted[token] = pack { { 0, 1 }, { 3, 2 }, { token % 4, (token + 1) % 4 }, { 1, 3 } }
  end
  local words = table.concat(wanted)
  t.equal(server_routes.decode(shape, base64((words:gsub("..", "%0\0\0"))), nil, 5), wanted)
  for descr, bytes in pairs { ["|u1"] = (words:gsub("(.).", "%1")), ["<u2"] = words } do
    for padding = 0, 2 do
      local header = ("{'descr': '%s', 'fortran_order': False}"):format(descr) .. (" "):rep(padding)
      local text = base64("\147NUMPY\1\0" .. string.char(#header, 0) .. header .. bytes)
      local function decode(given) return server_routes.decode(shape, given, server_routes.npy_layout, 5) end
      t.equal(decode(text), wanted)
      t.raises("aren't base64", decode, text:sub(1, -10) .. "!" .. text:sub(-8))
      t.raises("they cover", decode, text:sub(1, -9))
      t.raises("aren't a .npy array", decode, text:sub(1, 8))
    end
  end
end)

t.test("among eight experts, each repeated pair and each that is out of range is refused", function()
  local folder = t.folder()
  local config = json.read(CASE .. "/model/config.json")
  config.n_routed_experts, config.num_experts_per_tok, config.n_group, config.topk_group = 16, 8, 1, 1
  config.num_hidden_layers, config.indexer_types[4], config.mlp_layer_types = 4, "shared", nil
  json.write(folder .. "/config.json", config)
  local shape = require "qhost.model.declare"(folder)
  local function split(picks, layer)
    local valid = { 1, 2, 3, 4, 5, 6, 7, 8 }
    local layers = { valid, valid, valid, valid }
    layers[layer] = picks
    local text = base64(pack(layers))
    return require("qhost.native.routes").split(shape, text, 0, 2, 1)
  end
  t.equal(#split({ 1, 2, 3, 4, 5, 6, 7, 15 }, 2), 1)
  t.equal(#split({ 99, 0, 0, 0, 0, 0, 0, 0 }, 1), 1) -- a dense layer
  for i = 1, 8 do
    for j = 1, 8 do
      local picks = { 1, 2, 3, 4, 5, 6, 7, 8 }
      picks[i] = i == j and 16 or j
      for layer = 2, 4 do
        t.raises(i == j and "not 16" or ("expert %d twice"):format(j), split, picks, layer)
      end
    end
  end
end)

t.finish()

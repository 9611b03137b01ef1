-- From a model's folder to a native model without weights, through its family.
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local model_config = require "qhost.model.config"
local native = require "qhost.native.model"
local quantization = require "qhost.model.quantization"
local ranks = require "qhost.ranks"
local without_bom = require("qhost.text").without_bom
local wrapper = require "qhost.model.wrapper"

---@module "qhost.native.model"
local mirrored = ranks.mirror "qhost.native.model"

local STOCK, MAX_FAMILY_BYTES = "qhost.families.", 2 ^ 20

---@param model_type string
---@return function
local function stock_family(model_type)
  if package.preload[STOCK .. model_type] then return require(STOCK .. model_type) end
  local known = {}
  for name in pairs(package.preload) do
    if name:sub(1, #STOCK) == STOCK then known[#known + 1] = name:sub(#STOCK + 1) end
  end
  table.sort(known)
  local message =
    "unknown architecture: model_type is '%s', and qhost runs %s. For another, give a family file"
  fail(message, model_type, table.concat(known, ", "))
end

---@param path string
---@return function
local function own_family(path)
  local chunk, problem = load(without_bom(files.read(path, MAX_FAMILY_BYTES)), "@" .. path, "t")
  if not chunk then error(problem, 0) end
  local family = chunk()
  if type(family) ~= "function" then
    error("a family file must return a function of the config, but this one returns " .. type(family), 0)
  end
  return family
end

---@param config qhost.ModelConfig
---@param family_path? string
---@return qhost.Description
local function describe(config, family_path)
  local family = family_path and own_family(family_path) or stock_family(config:text("model_type", ""))
  local description = family(config)
  if type(description) ~= "table" then
    error("a family's function must return a table, but this one returns " .. type(description), 0)
  end
  return description
end

---A config may tie the head to the embedding although the files hold another, as after merging a trained head.
---transformers then uses that one.
---@param folder string
---@param description string
---@param head string
---@return boolean
local function has_own_head(folder, description, head)
  local tied = native.declare(description)
  local has_own = tied:has_own_head(folder, head .. ".weight")
  tied:close()
  return has_own
end

---@class qhost.DeclareOptions
---@field family? string the path of the user's own family file
---@field config? string a config's path, to read in place of the folder's two
---@field on_every_rank? boolean only rank 0 needs the family file, since the others get its result

---@class qhost.Declared
---@field config qhost.ModelConfig the text model's
---@field description qhost.Description
---@field quantization qhost.Quantization

---@param folder string
---@param fields any config.json
---@param opts qhost.DeclareOptions
---@return qhost.ModelHandle
---@return qhost.Declared
local function declare_from(folder, fields, opts)
  if not json.is_object(fields) then fail "expected a JSON object" end
  local config = model_config.new(fields)
  local is_wrapper = config.text_config ~= nil
  if is_wrapper then config = wrapper.text_config(config) end
  local description = describe(config, opts.family)
  if is_wrapper then wrapper.enclose(description) end
  local stored = quantization.read(not opts.config and folder or nil, config)
  description.fp8_block = description.fp8_block or stored.fp8_block
  local text = json.encode(description)
  local not_finite = text:match '"([%w_]+)":null'
  if not_finite then error(not_finite .. " isn't a finite number", 0) end
  if
    description.tie_word_embeddings
    and description.head
    and has_own_head(folder, text, description.head)
  then
    description.tie_word_embeddings = false
    text = json.encode(description)
  end
  return (opts.on_every_rank and mirrored or native).declare(text),
    { config = config, description = description, quantization = stored }
end

---@param folder string
---@param opts? qhost.DeclareOptions
---@return qhost.ModelHandle
---@return qhost.Declared
local function declare(folder, opts)
  opts = opts or {}
  local path = opts.config or folder .. "/config.json"
  local ok, handle, declared = pcall(declare_from, folder, json.read(path), opts)
  if ok then return handle, declared end
  fail("%s%s: %s", path, opts.family and " with the family " .. opts.family or "", tostring(handle))
end

return declare

-- From a model's folder to a native model without weights, through its family.
local files = require "qhost.files"
local json = require "qhost.json"
local model_config = require "qhost.model.config"
local native = require "qhost.native.model"
local quantization = require "qhost.model.quantization"
local ranks = require "qhost.ranks"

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
  error(message:format(model_type, table.concat(known, ", ")), 0)
end

---@param path string
---@return function
local function own_family(path)
  local text = files.read(path, MAX_FAMILY_BYTES):gsub("^\xEF\xBB\xBF", "")
  local chunk, problem = load(text, "@" .. path, "t")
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

---@class qhost.DeclareOptions
---@field family? string the path of the user's own family file
---@field config? string the config's path, if it isn't the folder's config.json
---@field on_every_rank? boolean only rank 0 needs the family file, since the others get its result

---@param folder string
---@param opts? qhost.DeclareOptions
---@return qhost.ModelHandle
---@return qhost.Description
local function declare(folder, opts)
  opts = opts or {}
  local path = opts.config or folder .. "/config.json"
  local fields = json.read(path)
  local ok, handle, description = pcall(function()
    if not json.is_object(fields) then error("expected a JSON object", 0) end
    local config = model_config.new(fields)
    local described = describe(config, opts.family)
    quantization.read(folder, config)
    local text = json.encode(described)
    local not_finite = text:match '"([%w_]+)":null'
    if not_finite then error(not_finite .. " isn't a finite number", 0) end
    return (opts.on_every_rank and mirrored or native).declare(text), described
  end)
  if ok then return handle, description end
  error(
    ("%s%s: %s"):format(path, opts.family and " with the family " .. opts.family or "", tostring(handle)),
    0
  )
end

return declare

-- A model's config.json, as a family file sees it: its fields, and readers that check them.
local fail = require "qhost.fail"
local json = require "qhost.json"

local config = {}

local MAX_SIZE = 2 ^ 20

---A field is also there as it is, `config.hidden_size`. A null counts as absent.
---@class qhost.ModelConfig
---@field [string] any
local Config = {}

---@param object table
---@return qhost.ModelConfig
function config.new(object)
  local fields = {}
  for key, value in pairs(object) do
    if value ~= json.null and not Config[key] then fields[key] = value end
  end
  return setmetatable(fields, { __index = Config })
end

---Fills in the fields that the config lacks.
---@param defaults table<string, any>
function Config:default(defaults)
  for key, value in pairs(defaults) do
    if self[key] == nil then self[key] = value end
  end
end

---@param self qhost.ModelConfig
---@param key string
---@param default any
---@param expected string
---@param is_valid fun(value: any): boolean
---@return any
local function read(self, key, default, expected, is_valid)
  local value = self[key]
  if value == nil and default == nil then error(key .. " is missing", 0) end
  if value == nil then return default end
  if not is_valid(value) then fail("%s must be %s", key, expected) end
  return value
end

---Without a default, each reader requires its field.
---@param key string
---@param default? integer
---@param min? integer 1 by default
---@param max? integer 2^20 by default
---@return integer
function Config:integer(key, default, min, max)
  min, max = min or 1, max or MAX_SIZE
  return read(
    self,
    key,
    default,
    ("an integer from %d to %d"):format(min, max),
    function(value) return type(value) == "number" and value % 1 == 0 and value >= min and value <= max end
  )
end

---@param key string
---@param default? number
---@return number
function Config:positive(key, default)
  return read(
    self,
    key,
    default,
    "a positive number",
    function(value) return type(value) == "number" and value > 0 end
  )
end

---@param key string
---@param default? boolean
---@return boolean
function Config:flag(key, default)
  return read(self, key, default, "true or false", function(value) return type(value) == "boolean" end)
end

---@param key string
---@param default? string
---@return string
function Config:text(key, default)
  return read(self, key, default, "a string", function(value) return type(value) == "string" end)
end

---@param key string
---@return any[] list empty if it is absent
function Config:list(key) return read(self, key, {}, "a list", json.is_list) end

---@param key string
---@return qhost.ModelConfig fields empty if it is absent
function Config:section(key) return config.new(read(self, key, {}, "an object", json.is_object)) end

---Refuses any other value of the field.
---@param key string
---@param supported string|number|boolean
function Config:expect(key, supported)
  local value = self[key]
  if value == nil or value == supported then return end
  local shown = type(value) == "string" and value or json.encode(value)
  fail("%s '%s' isn't supported, only '%s'", key, shown, tostring(supported))
end

---Whether a list with one of two words for each layer has `yes` for this one. A list may be too long, since
---people cut a model down by lowering num_hidden_layers.
---@param key string
---@param layer integer from 0
---@param yes string
---@param no string
---@return boolean
function Config:layer_is(key, layer, yes, no)
  local word = self:list(key)[layer + 1]
  if word ~= yes and word ~= no then
    fail("%s must list '%s' or '%s' for each layer, and layer %d has neither", key, yes, no, layer)
  end
  return word == yes
end

return config

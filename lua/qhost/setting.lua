-- A setting's declaration: its type, default and help, and whether a resume may change it.
local json = require "qhost.json"
local options = require "qhost.options"
local schedule = require "qhost.schedule"
local usage = require "qhost.usage"

local setting = {}

---@class qhost.SettingOptions
---@field type? string "integer", "number", "string", "boolean" or "table", joined by "|"; by default the default's
---@field min? number
---@field max? number
---@field choices? string[]
---@field schedule? boolean whether it takes a schedule's text, for run:value
---@field resume? "free"|"remarked"|"fixed" a change between two starts of a run passes, is noted, or is refused
---@field was? number|string|boolean the default in the recipe's earlier version, which a run that began under it keeps
---@field help? string by default the comment beside it

---A default of false or nil means that it is unset, and key=false unsets it again.
---@class qhost.Setting: qhost.SettingOptions
---@field type string
---@field default? any
---@field is_path? boolean never empty
local Setting = {}

local OPTIONS = {
  type = { type = "string" },
  min = { type = "number" },
  max = { type = "number" },
  choices = { type = "table" },
  schedule = { type = "boolean" },
  resume = { type = "string", choices = { "free", "remarked", "fixed" }, default = "remarked" },
  was = { type = "number|string|boolean" },
  help = { type = "string" },
}
local TYPES = { integer = true, number = true, string = true, boolean = true, table = true }
local BOOLEANS = { ["true"] = true, ["false"] = false }
local NEAR_BOOLEANS = { yes = true, no = true, on = true, off = true } -- as text, "no" would count as true

---Declares a setting in q.config's table, where a plain default says too little.
---@param default any false leaves it unset
---@param opts? qhost.SettingOptions
---@return any declaration which q.config replaces with the value
function setting.new(default, opts)
  local self = options.check("q.setting", opts, OPTIONS)
  for name in (self.type or ""):gmatch "[^|]+" do
    if not TYPES[name] then
      error(("q.setting: no type '%s'%s"):format(name, options.suggest(name, TYPES)), 2)
    end
  end
  local unset = self.choices and "string" or self.schedule and "number" or "boolean|number|string"
  self.default, self.type = default, self.type or default == false and unset or type(default)
  return setmetatable(self, Setting)
end

---As q.setting, for one that says which run this is: a resume refuses to change it.
---@param default any
---@param opts? qhost.SettingOptions
---@return any declaration
function setting.fixed(default, opts)
  local self = setting.new(default, opts) --[[@as qhost.Setting]]
  self.resume = "fixed"
  return self
end

---A plain default with one of these names also declares its resume rule, so that plain recipes resume safely.
---@type table<string, { resume: string, is_path?: boolean }>
local IMPLIED = {
  out = { resume = "free", is_path = true },
  model = { resume = "fixed", is_path = true },
  data = { resume = "fixed", is_path = true },
}
for name in ("steps save_every keep_checkpoints"):gmatch "%S+" do
  IMPLIED[name] = { resume = "free" }
end
for name in
  ("quantize shared_outer rank alpha targets seed rom columns chat max_length held_out"):gmatch "%S+"
do
  IMPLIED[name] = { resume = "fixed" }
end

---@param name string
---@param entry any of q.config's table: a declaration, or a plain default, which is short for one
---@return qhost.Setting
function setting.of(name, entry)
  if getmetatable(entry) == Setting then return entry end
  local implied = IMPLIED[name] or {}
  local self = setting.new(entry, { resume = implied.resume, schedule = type(entry) == "number" })
  if implied.is_path and entry == false then self.type = "string" end
  self.is_path = implied.is_path
  return self
end

---The declarations behind each table that q.config has returned.
---@type table<table, table<string, qhost.Setting>>
setting.declared = setmetatable({}, { __mode = "k" })

---@param config table<string, any> from q.config, or any other table
---@param name string
---@return qhost.Setting
function setting.find(config, name) return (setting.declared[config] or {})[name] or setting.of(name, false) end

---@param self qhost.Setting
---@param kind string
---@return boolean
local function takes(self, kind) return ("|" .. self.type .. "|"):find("|" .. kind .. "|", 1, true) ~= nil end

---What is wrong with `value`, as the end of a sentence about the setting, or nil.
---@param self qhost.Setting
---@param value any
---@return string?
function setting.fault(self, value)
  if value == false and not self.default then return nil end
  if self.schedule and type(value) == "string" then
    local ok, problem = pcall(schedule.parse, value, 1)
    return not ok and ": " .. tostring(problem) or nil
  end
  local fault = options.fault(value, self)
  return fault and " " .. fault
end

---@param text string JSON, or name=value pairs joined by commas
---@return table?
local function parse_table(text)
  if text:find "^%s*[{[]" then
    local ok, value = pcall(json.decode, text)
    return ok and value or nil
  end
  local fields = {}
  for _, item in ipairs(usage.split_at_commas(text)) do
    local name, value = item:match "^([%a_][%w_]*)%s*=%s*(.*)$"
    if not name or fields[name] ~= nil then return nil end
    fields[name] = BOOLEANS[value:lower()]
    if fields[name] == nil then fields[name] = value:find "^%-?[%d.]+$" and tonumber(value) or value end
  end
  return fields
end

---@param self qhost.Setting
---@param text string
---@return any value nil if the text is none of the setting's types
---@return string? expected
local function read(self, text)
  local number, boolean = tonumber(text), BOOLEANS[text:lower()]
  if boolean == false and not self.default and not self.is_path then return false end
  if takes(self, "boolean") and boolean ~= nil then return boolean end
  if takes(self, "boolean") and (self.type == "boolean" or NEAR_BOOLEANS[text:lower()]) then
    return nil, "true or false"
  end
  if number and number == number and (takes(self, "number") or takes(self, "integer")) then return number end
  if takes(self, "string") or (self.schedule and text:find "^[%a_]+:") then return text end
  if takes(self, "table") then return parse_table(text), "JSON, or such as name=value,name=value" end
  return nil, "a number"
end

---The value that `name=text` on the command line stands for.
---@param self qhost.Setting
---@param name string
---@param text string
---@return any
function setting.parse(self, name, text)
  if text == "" and self.is_path then usage.fail("%s= needs a value", name) end
  if self.default and not (TYPES[self.type] ~= nil and self.type ~= "table" or self.type:find "|") then
    usage.fail("%s is a %s, so it can only be changed in the recipe", name, self.type)
  end
  if text == "" and not self.default and self.type == "string" then return false end
  local value, expected = read(self, text)
  if value == nil then usage.fail("%s must be %s, got '%s'", name, expected, text) end
  local fault = setting.fault(self, value)
  if fault then usage.fail("%s%s", name, fault) end
  return value
end

return setting

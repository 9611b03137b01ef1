-- help(x), from the same annotations as the API reference.
local fail = require "qhost.fail"
local inspect = require "qhost.inspect"
local options = require "qhost.options"
local reference = require "qhost.reference"

local help = {}

local WIDTH = 100

---@param text string
---@param margin string
---@return string
local function wrap(text, margin)
  local lines = {}
  for word in text:gmatch "%S+" do
    local joined = #lines > 0 and lines[#lines] .. " " .. word
    if joined and #joined <= WIDTH then
      lines[#lines] = joined
    else
      lines[#lines + 1] = margin .. word
    end
  end
  return table.concat(lines, "\n")
end

---@param lines string[]
---@param text string
---@param margin string
local function add_text(lines, text, margin) lines[#lines + 1] = text ~= "" and wrap(text, margin) or nil end

---@param topic qhost.Topic
---@param margin string
---@return string
local function describe_topic(topic, margin)
  local lines = { margin .. topic.name .. (topic.type and ": " .. reference.shorten(topic.type) or "") }
  add_text(lines, topic.text, margin .. "  ")
  for _, field in ipairs(topic.fields) do
    local note = field.text ~= "" and "  -- " .. field.text or ""
    lines[#lines + 1] = ("%s  %s: %s%s"):format(margin, field.name, reference.shorten(field.type), note)
  end
  for _, entry in ipairs(topic.entries) do
    lines[#lines + 1] = "  " .. entry.signature
    add_text(lines, entry.text, "      ")
  end
  for _, module in ipairs(reference.modules) do
    if module.name:match "^(.*)%." == topic.name then
      lines[#lines + 1] = "  " .. module.name
      add_text(lines, module.text, "      ")
    end
  end
  return table.concat(lines, "\n")
end

---@param entry qhost.Entry
---@return string
local function describe_entry(entry)
  local lines = { entry.signature }
  add_text(lines, entry.text, "  ")
  for _, slot in ipairs(entry.slots) do
    local label = slot.name == "" and "returns" or slot.name:gsub("%?$", "") .. ":"
    if slot.text ~= "" then add_text(lines, label .. " " .. slot.text, "  ") end
  end
  for _, topic in ipairs(reference.mentioned(entry.slots)) do
    if #topic.entries == 0 then lines[#lines + 1] = describe_topic(topic, "  ") end
  end
  return table.concat(lines, "\n")
end

---@return table<string, qhost.Topic|qhost.Entry>
local function public_names()
  local names = {}
  for _, topics in ipairs { reference.modules, reference.public_types() } do
    for _, topic in pairs(topics) do
      names[topic.name] = topic
      for _, entry in ipairs(topic.entries) do
        names[entry.name] = entry
      end
    end
  end
  return names
end

---@param value any
---@return qhost.Topic|qhost.Entry|nil
local function look_up(value)
  if type(value) == "string" then
    local names = public_names()
    return names[value]
      or names["q." .. value]
      or fail("there is no help on '%s'%s", value, options.suggest(value, names))
  end
  if reference.by_value[value] then return reference.by_value[value] end
  if type(value) ~= "function" then return reference.class_of(value) end
  local entry = reference.describe(value)
  local as_method = entry and entry.name:find ":" and public_names()[entry.name:lower()]
  return as_method or entry
end

---@param value any a module, a function, an object, or the name of one
---@return string
function help.describe(value)
  local found = look_up(value)
  if not found then return ("a %s with no annotations: %s"):format(type(value), inspect.format(value)) end
  return found.signature and describe_entry(found --[[@as qhost.Entry]])
    or describe_topic(found --[[@as qhost.Topic]], "")
end

return help

-- The fields of a record: the names that they go by, the caller's own names for them, and their text.
local fail = require "qhost.fail"
local json = require "qhost.json"
local older_run = require "qhost.older_run"
local options = require "qhost.options"
local progress = require "qhost.progress"
local structured = require "qhost.data.structured"
local trim = require("qhost.text").trim

local fields = {}

---Each field that qhost reads, with the other names under which data sets hold it.
---@type table<string, string[]>
local OTHER_NAMES = {
  messages = { "conversations", "conversation" },
  prompt = { "instruction", "question", "problem", "query" },
  completion = { "output", "response", "answer", "solution" },
  answer = { "output", "response", "completion" },
  input = { "context" },
  history = {},
  system = { "system_prompt", "system_message" },
  tools = { "functions" },
  chosen = {},
  rejected = {},
  text = {},
}

---The answer is looked for in GOLD, then in a reply (which may be a model's wrong one), and then in LAST_ANSWERS.
local GOLD =
  { "answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer", "gold_answer" }
local LAST_ANSWERS = { "solution", "target", "label" }
local EXACT_DIGITS = 15 -- that a Lua number always holds

---@type table<string, true>
fields.KNOWN = {}
for name, others in pairs(OTHER_NAMES) do
  for _, known in ipairs { name, unpack(others) } do
    fields.KNOWN[known] = true
  end
end

---Where a record came from, and the fields that the caller named in it.
---@type table<table, { origin: string, columns: table<string, string> }>
fields.sources = setmetatable({}, { __mode = "k" })

local noted = {} ---@type table<string, true>

---Prints a remark only once, however many records it applies to.
---@param text string
function fields.note(text)
  if not noted[text] then progress.say(text) end
  noted[text] = true
end

---@param record table
---@return string? origin its file and line
function fields.origin(record) return fields.sources[record] and fields.sources[record].origin end

---Whether the caller named this field's column.
---@param record table
---@param name string
---@return boolean
function fields.is_named(record, name)
  local source = fields.sources[record]
  return source ~= nil and source.columns[name] ~= nil
end

---A name as it is compared: in lower case, and without the space around it.
---@param name string
---@return string
function fields.fold(name) return trim(name):lower() end

---The record's key that is `name` in any letter case.
---@param record table
---@param name string
---@return string?
function fields.key(record, name)
  if record[name] ~= nil then return name end
  local found
  for key in pairs(record) do
    if type(key) == "string" and fields.fold(key) == fields.fold(name) then
      if found then fail("the record has '%s' twice, in different letter cases", name) end
      found = key
    end
  end
  return found
end

---The table and the key that hold a column. A dotted name leads into objects, or the text of one.
---@param record table
---@param column string such as "reward_model.ground_truth"
---@return table? holder, string key
local function locate(record, column)
  local key = fields.key(record, column)
  if key then return record[key] ~= json.null and record or nil, key end
  local outer, rest = column:match "^([^.]+)%.(.+)$"
  local inner = outer and record[fields.key(record, outer)]
  if type(inner) == "string" then inner = structured.decode(inner) end
  if type(inner) == "table" then return locate(inner, rest) end
  return nil, column
end

---The key that holds a field, under its own name or else under just one of its others.
---@param record table
---@param name string
---@return string?
function fields.find(record, name)
  local found = fields.key(record, name)
  if found then return found end
  for _, other in ipairs(OTHER_NAMES[name]) do
    local key = fields.key(record, other)
    if key and found then
      fail("'%s' or '%s' could be the %s: choose, as in columns=%s=%s", found, key, name, name, found)
    end
    found = found or key
  end
  return found
end

---The key of the prompt, which is the `input` of a record that has nothing else.
---@param record table
---@return string?
function fields.prompt(record) return fields.find(record, "prompt") or fields.key(record, "input") end

---@param record table
---@param name string
---@return string
local function lacks(record, name)
  local keys = table.concat(json.keys(record), ", "):sub(1, 500)
  return ("the record has no '%s', only: %s"):format(name, keys)
end

---@param record table
---@param name string
---@return string key
function fields.need(record, name)
  return name == "prompt" and fields.prompt(record)
    or fields.find(record, name)
    or fail("%s; name its column with columns=%s=NAME", lacks(record, name), name)
end

---The shortest exact form of `number` without an exponent, as a person would write it.
---@param number number
---@return string
local function decimal(number)
  for places = 0, 30 do
    local text = ("%." .. places .. "f"):format(number)
    if tonumber(text) == number then return text end
  end
  return tostring(number)
end

---Numbers and booleans count as text, as the file spells them.
---@param record table
---@param key string|integer
---@return string
function fields.text(record, key)
  local value = record[key]
  if type(value) == "number" then
    local literal = json.literal(record, key)
    if literal and literal ~= decimal(value) then older_run.differs "a number such as 1.50" end
    return literal or decimal(value)
  end
  if type(value) == "boolean" then return tostring(value) end
  if type(value) ~= "string" then fail("'%s' must be text", key) end
  return value
end

---An answer as text: a list of one is its item, and a message its content.
---@param holder table
---@param key string|integer
---@return string?
local function answer_text(holder, key)
  local answer = holder[key]
  if type(answer) == "table" then
    return #answer == 1 and answer_text(answer, 1) or answer.role and answer_text(answer, "content") or nil
  end
  if type(answer) == "number" then
    local text, literal = decimal(answer), json.literal(holder, key)
    return #text > EXACT_DIGITS and literal or text
  end
  if type(answer) == "boolean" then return tostring(answer) end
  return type(answer) == "string" and answer:find "%S" and answer or nil
end

---The first of these columns that isn't blank.
---@param record table
---@param columns string[]
---@return table? holder, string key
local function first_of(record, columns)
  for _, column in ipairs(columns) do
    local holder, key = locate(record, column)
    if holder and tostring(holder[key]):find "%S" then return holder, key end
  end
  return nil, ""
end

---A question's answer. Nil if there is none, or none that is text: a reward may still read it in the record.
---@param record table
---@return string?
function fields.answer(record)
  local holder, key = first_of(record, fields.is_named(record, "answer") and { "answer" } or GOLD)
  if not (holder or fields.is_named(record, "answer")) then
    holder, key = first_of(record, { fields.find(record, "answer") or "answer", unpack(LAST_ANSWERS) })
  end
  return holder and answer_text(holder, key)
end

---The record's columns that no field is read from.
---@param record table
---@param has_answer boolean whether one is looked for
---@return string[]
function fields.unread(record, has_answer)
  local read, unread, source = { chat_template_kwargs = true }, {}, fields.sources[record]
  for _, columns in ipairs { source and source.columns or {}, has_answer and GOLD or {} } do
    for _, column in pairs(columns) do
      read[fields.fold(column)], read[fields.fold(column):match "^[^.]*"] = true, true
    end
  end
  local holder, last = first_of(record, LAST_ANSWERS)
  if has_answer and holder and answer_text(holder, last) == fields.answer(record) then
    read[fields.fold(last)] = true
  end
  for key in pairs(record) do
    local name = fields.fold(tostring(key))
    if not (read[name] or fields.KNOWN[name]) then unread[#unread + 1] = tostring(key) end
  end
  table.sort(unread)
  return unread
end

---@param columns? string|table<string, string>|false such as "prompt=Question,completion=Reply"
---@return table<string, string> columns by field
function fields.parse_columns(columns)
  local given, parsed = type(columns) == "table" and columns or {}, {}
  for pair in (type(columns) == "string" and columns or ""):gmatch "[^,]+" do
    local name, column = pair:match "^([^=]+)=(.+)$"
    if not name then fail("columns: expected FIELD=COLUMN, as in prompt=question, got '%s'", pair) end
    given[fields.fold(name)] = column
  end
  for name, column in pairs(given) do
    if not OTHER_NAMES[name] then
      fail("columns: unknown field '%s'%s", tostring(name), options.suggest(name, OTHER_NAMES))
    end
    if type(column) ~= "string" then fail("columns: the column of '%s' must be a name", name) end
    parsed[name] = column
  end
  return parsed
end

local MAY_BE_ABSENT = { input = true, history = true, system = true, tools = true }

---Copies each named column to its field.
---@param record table
---@param columns table<string, string>
function fields.apply_columns(record, columns)
  local values = {}
  for name, column in pairs(columns) do
    local holder, key = locate(record, column)
    if not holder and not MAY_BE_ABSENT[name] then error(lacks(record, column), 0) end
    local value = holder and holder[key]
    local is_exact = name == "answer" and type(value) == "number" and #decimal(value) <= EXACT_DIGITS
    values[name] = holder and not is_exact and json.literal(holder, key) or value
  end
  for name in pairs(columns) do
    record[name] = values[name]
  end
end

return fields

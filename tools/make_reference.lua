-- Writes the API reference from the annotations that are compiled into the binary.
--
--   build/qhost tools/make_reference.lua
local files = require "qhost.files"
local q = require "qhost"
local reference = require "qhost.reference"
local tables = require "qhost.tables"

local cfg = q.config { out = "docs/reference.md" }

local lines = {
  "# API reference",
  "",
  "This page lists every public function and type. A `?` marks what may be left out. "
    .. "`build/qhost tools/make_reference.lua` writes it from the library's annotations, which the REPL shows too:",
  "",
  "```sh",
  "qhost <<< 'help \"policy:step\"'",
  "```",
}

---@param slot qhost.Slot
---@return string
local function describe_field(slot)
  local field = ("`%s: %s`"):format(slot.name, reference.shorten(slot.type))
  return slot.text == "" and field or ("%s (%s)"):format(field, slot.text)
end

---@param entry qhost.Entry
---@return string
local function describe_entry(entry)
  local parts = { ("- `%s`"):format(entry.signature), entry.text ~= "" and entry.text or nil }
  for _, slot in ipairs(entry.slots) do
    local name, text = slot.name:gsub("%?$", ""), slot.text
    if name == "" then
      name, text = text:match "^(%S*) ?(.*)"
    end
    if text ~= "" then parts[#parts + 1] = ("`%s`: %s."):format(name, text) end
  end
  return table.concat(parts, " ")
end

---@param topic qhost.Topic
---@return string
local function introduce(topic)
  local parts, fields = { topic.text ~= "" and topic.text or nil }, {}
  if topic.type then table.insert(parts, 1, ("`%s`."):format(reference.shorten(topic.type))) end
  for i, field in ipairs(topic.fields) do
    fields[i] = describe_field(field)
  end
  parts[#parts + 1] = #fields > 0 and table.concat(fields, ", ") or nil
  return table.concat(parts, " ")
end

---@param topic qhost.Topic
local function add_section(topic)
  local introduction = introduce(topic)
  lines[#lines + 1] = ("\n## %s\n"):format(topic.name)
  lines[#lines + 1] = introduction ~= "" and introduction .. "\n" or nil
  for _, entry in ipairs(topic.entries) do
    lines[#lines + 1] = describe_entry(entry)
  end
end

for _, module in ipairs(reference.modules) do
  add_section(module)
end
local types, plain = reference.public_types(), { "\n## Plain tables and functions\n" }
for _, name in ipairs(tables.sorted_keys(types)) do
  if #types[name].entries > 0 then
    add_section(types[name])
  else
    plain[#plain + 1] = ("- **%s** %s"):format(name, introduce(types[name]))
  end
end
files.write(cfg.out, table.concat(lines, "\n") .. "\n" .. table.concat(plain, "\n") .. "\n")

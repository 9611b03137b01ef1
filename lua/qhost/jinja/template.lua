-- Jinja templates, rendered as transformers renders chat templates.
local compiler = require "qhost.jinja.compiler"
local globals = require "qhost.jinja.globals"
local lexer = require "qhost.jinja.lexer"
local limits = require "qhost.jinja.limits"
local parser = require "qhost.jinja.parser"
local tables = require "qhost.tables"

local template = {}

---@class qhost.jinja.Template
---@field name string
---@field strings table<string, true> its string literals
---@field names table<string, true> the names in it
---@field body qhost.jinja.Statement
local Template = {}
Template.__index = Template

---@param source string
---@param name string names the template in errors
---@return qhost.jinja.Template
function template.compile(source, name)
  return limits.run(name, function()
    local tokens, strings, names = lexer.scan(source), {}, {}
    for _, token in ipairs(tokens) do
      if token.type == "string" then strings[token.value] = true end
      if token.type == "name" then names[token.value] = true end
    end
    return setmetatable(
      { name = name, strings = strings, names = names, body = compiler.compile(parser.parse(tokens)) },
      Template
    )
  end)
end

---@param variables table<string, any> made by qhost.jinja.values
---@param watched? any[] values that the template loops over
---@return string text
---@return table<integer, qhost.jinja.Span> spans what a loop wrote for each watched value, if anything
function Template:render(variables, watched)
  local scope, output = tables.merge({ globals }, variables), { size = 0, watched = {}, spans = {} }
  for i, value in ipairs(watched or {}) do
    output.watched[value] = i
  end
  limits.run(self.name, function() return self.body(scope, output) end)
  return table.concat(output), output.spans
end

return template

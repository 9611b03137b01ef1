-- Jinja's grammar of statements: turns tokens into a tree.
local fail = require "qhost.fail"
local limits = require "qhost.jinja.limits"

---@class qhost.jinja.Parser
local Parser = require "qhost.jinja.expression_parser"

local parser = {}

---Each reads what follows its tag's name, up to the last "%}" of the construct.
---@type table<string, fun(self: qhost.jinja.Parser): qhost.jinja.Node>
local tags = {}

---@return qhost.jinja.Node
function Parser:tag()
  local name = self:name()
  if name:find("^end") or name == "else" or name == "elif" then fail("unexpected '%s'", name) end
  if not tags[name] then fail("the tag '%s' is not supported", name) end
  local node = tags[name](self)
  self:expect("%}")
  return node
end

---A statement's `cost` is the number of its own tokens, which bounds the operations that it does.
---@type fun(self: qhost.jinja.Parser): qhost.jinja.Node
Parser.statement = limits.nested(function(self)
  local first, nested_cost = self.index, self.cost
  local token = self:next()
  local node
  if token.type == "text" then
    node = { type = "print", value = { type = "constant", value = token.value } }
  elseif token.value == "{{" then
    node = { type = "print", value = self:tuple(self.expression) }
    self:expect("}}")
  else
    node = self:tag()
  end
  node.line, node.cost = token.line, self.index - first - (self.cost - nested_cost)
  self.cost = self.cost + node.cost
  return node
end)

---Reads the "%}" of an opening tag, then statements up to one of the named tags.
---@param ... string the last is the construct's end tag
---@return qhost.jinja.Node[] body
---@return string tag the one that was found
function Parser:body_until(...)
  self:expect("%}")
  local body, line = {}, limits.line
  while self:peek().type ~= "eof" do
    for _, name in ipairs { ... } do
      if self:at("{%") and self:at(name, 1) then
        self:next()
        return body, self:name()
      end
    end
    body[#body + 1] = self:statement()
  end
  limits.line = line
  fail("'%s' is missing", (select(-1, ...)))
end

---The same, for a body in which "break" and "continue" are allowed or are not.
---@param in_loop boolean
---@param ... string
---@return qhost.jinja.Node[]
---@return string
function Parser:own_body_until(in_loop, ...)
  local outer = self.in_loop
  self.in_loop = in_loop
  local body, tag = self:body_until(...)
  self.in_loop = outer
  return body, tag
end

---What is assigned to: a name, a namespace's attribute, or a tuple of them.
---@type fun(self: qhost.jinja.Parser): qhost.jinja.Node
Parser.target = limits.nested(function(self)
  if self:accept("(") then
    local node = self:tuple(self.target)
    self:expect(")")
    return node
  end
  local node = { type = "name", name = self:name() }
  return self:accept(".") and { type = "attribute", object = node, name = self:name() } or node
end)

---Reads a body whose text goes through filters: `set x | f` and `filter f`.
---@param has_filter boolean whether a filter's name comes next
---@param end_tag string
---@return qhost.jinja.Node expression
function Parser:captured(has_filter, end_tag)
  local capture = { type = "capture" }
  local node = capture
  while has_filter do
    node, has_filter = self:filter(node), self:accept("|") ~= nil
  end
  capture.body = self:own_body_until(false, end_tag)
  return node
end

tags["if"] = function(self)
  local node, tag = { type = "if" }, "elif"
  while tag == "elif" do
    local branch = { line = limits.line, condition = self:tuple(self.disjunction) }
    branch.body, tag = self:body_until("elif", "else", "endif")
    table.insert(node, branch)
  end
  node.otherwise = tag == "else" and self:body_until("endif") or {}
  return node
end

tags["for"] = function(self)
  local node = { type = "for", target = self:tuple(self.target) }
  self:expect("in")
  node.items = self:tuple(self.disjunction)
  node.condition = self:accept("if") and self:expression()
  if self:accept("recursive") then fail("recursive loops are not supported") end
  local body, tag = self:own_body_until(true, "else", "endfor")
  node.body, node.otherwise = body, tag == "else" and self:body_until("endfor") or {}
  return node
end

tags["set"] = function(self)
  local node = { type = "set", target = self:tuple(self.target) }
  node.value = self:accept("=") and self:tuple(self.expression)
    or self:captured(self:accept("|") ~= nil, "endset")
  return node
end

tags["macro"] = function(self)
  local node = { type = "macro", name = self:name(), parameters = {}, defaults = {} }
  self:expect("(")
  self:items_until(")", function()
    table.insert(node.parameters, self:name())
    node.defaults[#node.parameters] = self:accept("=") and self:expression()
  end)
  node.body = self:own_body_until(false, "endmacro")
  return node
end

tags["filter"] = function(self) return { type = "print", value = self:captured(true, "endfilter") } end

-- transformers' mark around the assistant's text. Masks don't depend on it.
tags["generation"] = function(self)
  return { type = "scope", body = self:own_body_until(false, "endgeneration") }
end

for _, name in ipairs { "break", "continue" } do
  tags[name] = function(self)
    if not self.in_loop then fail("'%s' is outside a loop", name) end
    return { type = "jump", name = name }
  end
end

---@param tokens qhost.jinja.Token[]
---@return qhost.jinja.Node[]
function parser.parse(tokens)
  local self, body = setmetatable({ tokens = tokens, index = 1, in_loop = false, cost = 0 }, Parser), {}
  while self:peek().type ~= "eof" do
    body[#body + 1] = self:statement()
  end
  return body
end

return parser

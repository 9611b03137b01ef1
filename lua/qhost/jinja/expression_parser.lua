-- A cursor over tokens, and Jinja's grammar of expressions. parser.lua adds the statements.
local fail = require "qhost.fail"
local limits = require "qhost.jinja.limits"
local values = require "qhost.jinja.values"

---@alias qhost.jinja.Node table<string|integer, any> `type` says which other fields it has

---@class qhost.jinja.Parser
---@field tokens qhost.jinja.Token[]
---@field index integer
---@field in_loop boolean
---@field cost integer of the statements read so far
local Parser = {}
Parser.__index = Parser

-- stylua: ignore
local CONSTANTS = {
  ["true"] = true, True = true, ["false"] = false, False = false, none = values.none, None = values.none,
}
local MACRO_EXTRAS = { varargs = true, kwargs = true }
local COMPARISONS = { "==", "!=", "<", "<=", ">", ">=", "in" }
local ARITHMETIC = { { "+", "-" }, { "~" }, { "*", "/", "//", "%" }, { "**" } } -- loosest first

---@param value any
---@return qhost.jinja.Node
local function constant(value) return { type = "constant", value = value } end

---@return qhost.jinja.Token
function Parser:peek() return self.tokens[self.index] end

---@return qhost.jinja.Token
function Parser:next()
  local token = self:peek()
  self.index, limits.line = math.min(self.index + 1, #self.tokens), token.line
  return token
end

---Whether the token `ahead` places on is this symbol or word.
---@param word string
---@param ahead? integer
---@return boolean
function Parser:at(word, ahead)
  local token = self.tokens[self.index + (ahead or 0)]
  return token ~= nil and token.value == word and (token.type == "symbol" or token.type == "name")
end

---Moves over the next token if it is one of these symbols or words, and returns it.
---@param ... string
---@return string?
function Parser:accept(...)
  for _, word in ipairs { ... } do
    if self:at(word) then return self:next().value end
  end
  return nil
end

---@param wanted string
function Parser:unexpected(wanted)
  local token = self:next()
  fail("expected %s, got %s", wanted, token.type == "eof" and token.value or "'" .. token.value .. "'")
end

---@param word string
function Parser:expect(word)
  if not self:accept(word) then self:unexpected("'" .. word .. "'") end
end

---@return string
function Parser:name()
  if self:peek().type ~= "name" then self:unexpected("a name") end
  return self:next().value
end

---Calls `read_item` for each item of a list with commas, and moves over `closer`.
---@param closer string
---@param read_item fun()
function Parser:items_until(closer, read_item)
  while not self:accept(closer) do
    read_item()
    if not self:accept(",") then return self:expect(closer) end
  end
end

---Reads what follows "(" in a call: positional arguments, and named ones in `named`.
---@return qhost.jinja.Node
function Parser:arguments()
  local arguments = { named = {} }
  self:items_until(")", function()
    if self:accept("*", "**") then fail("unpacking arguments with * or ** is not supported") end
    if self:at("=", 1) then
      local name = self:name()
      self:next()
      table.insert(arguments.named, { name = name, value = self:expression() })
    else
      table.insert(arguments, self:expression())
    end
  end)
  return arguments
end

---@return qhost.jinja.Node
function Parser:bracketed()
  local node = { type = "tuple" }
  if self:accept("[") then
    node.type = "list"
    self:items_until("]", function() table.insert(node, self:expression()) end)
  elseif self:accept("{") then
    node.type = "dict"
    self:items_until("}", function()
      table.insert(node, self:expression())
      self:expect(":")
      table.insert(node, self:expression())
    end)
  elseif self:accept("(") then
    if not self:at(")") then node = self:tuple(self.expression) end
    self:expect(")")
  else
    self:unexpected("an expression")
  end
  return node
end

---@return qhost.jinja.Node
function Parser:primary()
  local type = self:peek().type
  if type == "name" then
    local name = self:name()
    if MACRO_EXTRAS[name] then fail("'%s' is not supported", name) end
    return CONSTANTS[name] ~= nil and constant(CONSTANTS[name]) or { type = "name", name = name }
  elseif type == "string" then
    local parts = {}
    while self:peek().type == "string" do
      parts[#parts + 1] = self:next().value
    end
    return constant(table.concat(parts))
  elseif type == "integer" then
    return constant(self:next().value)
  elseif type == "float" then
    return constant(values.float(self:next().value))
  end
  return self:bracketed()
end

---Reads what follows "[": an index, or a slice.
---@param object qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:subscript(object)
  local bounds = {}
  repeat
    bounds[#bounds + 1] = (self:at(":") or self:at("]")) and constant(values.none) or self:expression()
  until #bounds == 3 or not self:accept(":")
  self:expect("]")
  if #bounds == 1 then return { type = "item", object = object, key = bounds[1] } end
  return { type = "slice", object = object, bounds = bounds }
end

---@param node qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:postfix(node)
  while true do
    local symbol = self:accept(".", "[", "(")
    if not symbol then return node end
    if symbol == "[" then
      node = self:subscript(node)
    elseif symbol == "(" then
      node = { type = "call", callee = node, arguments = self:arguments() }
    elseif self:peek().type == "integer" then
      node = { type = "item", object = node, key = constant(self:next().value) }
    else
      node = { type = "attribute", object = node, name = self:name() }
    end
  end
end

---Reads what follows "|".
---@param operand qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:filter(operand)
  local node = { type = "filter", operand = operand, name = self:name(), line = limits.line }
  node.arguments = self:accept("(") and self:arguments() or { named = {} }
  return node
end

---Reads what follows "is". One argument may go without brackets, as in `n is divisibleby 3`.
---@param operand qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:test(operand)
  local negated = self:accept("not")
  local node = { type = "test", operand = operand, name = self:name(), line = limits.line }
  node.arguments = self:accept("(") and self:arguments()
  if not node.arguments then
    local starts_value = self:peek().type ~= "symbol" or self:at("[") or self:at("{")
    local has_argument = starts_value and not (self:at("else") or self:at("or") or self:at("and"))
    node.arguments = { named = {}, has_argument and self:postfix(self:primary()) or nil }
  end
  return negated and { type = "not", operand = node } or node
end

---A sign binds tighter than a filter: `-x|abs` is `(-x)|abs`.
---@type fun(self: qhost.jinja.Parser): qhost.jinja.Node
Parser.signed = limits.nested(function(self)
  local sign = self:accept("-", "+")
  if not sign then return self:postfix(self:primary()) end
  return { type = "binary", operator = "*", left = constant(sign == "-" and -1 or 1), right = self:signed() }
end)

---@return qhost.jinja.Node
function Parser:filtered()
  local node = self:signed()
  while self:at("|") or self:at("is") do
    node = self:next().value == "|" and self:filter(node) or self:test(node)
  end
  return node
end

---@param level integer an index of ARITHMETIC
---@return qhost.jinja.Node
function Parser:arithmetic(level)
  if not ARITHMETIC[level] then return self:filtered() end
  local node = self:arithmetic(level + 1)
  while true do
    local operator = self:accept(unpack(ARITHMETIC[level]))
    if not operator then return node end
    node = { type = "binary", operator = operator, left = node, right = self:arithmetic(level + 1) }
  end
end

---Comparisons chain, as in `a < b < c`.
---@return qhost.jinja.Node
function Parser:comparison()
  local node = { type = "comparison", operators = {}, self:arithmetic(1) }
  while true do
    local negated = self:at("in", 1) and self:accept("not")
    local operator = self:accept(unpack(COMPARISONS))
    if not operator then return #node == 1 and node[1] or node end
    table.insert(node.operators, negated and "not in" or operator)
    table.insert(node, self:arithmetic(1))
  end
end

---@type fun(self: qhost.jinja.Parser): qhost.jinja.Node
Parser.negation = limits.nested(
  function(self)
    return self:accept("not") and { type = "not", operand = self:negation() } or self:comparison()
  end
)

---@param word "and"|"or"
---@param read_operand fun(self: qhost.jinja.Parser): qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:logic(word, read_operand)
  local node = read_operand(self)
  while self:accept(word) do
    node = { type = word, left = node, right = read_operand(self) }
  end
  return node
end

---@return qhost.jinja.Node
function Parser:conjunction() return self:logic("and", self.negation) end

---An expression without an inline "if".
---@return qhost.jinja.Node
function Parser:disjunction() return self:logic("or", self.conjunction) end

---@type fun(self: qhost.jinja.Parser): qhost.jinja.Node
Parser.expression = limits.nested(function(self)
  local node = self:disjunction()
  while self:accept("if") do
    node = { type = "conditional", yes = node, condition = self:disjunction() }
    node.no = self:accept("else") and self:expression() or constant(values.undefined)
  end
  return node
end)

---One item, or with commas a tuple of them.
---@param read_item fun(self: qhost.jinja.Parser): qhost.jinja.Node
---@return qhost.jinja.Node
function Parser:tuple(read_item)
  local node = { type = "tuple", read_item(self) }
  if not self:at(",") then return node[1] end
  while self:accept(",") and not (self:at(")") or self:at("%}") or self:at("}}")) do
    table.insert(node, read_item(self))
  end
  return node
end

return Parser

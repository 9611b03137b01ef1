-- Turns a template's tree into closures. No part of a template ever becomes Lua source.
local fail = require "qhost.fail"
local filters = require "qhost.jinja.filters"
local format = require "qhost.jinja.format"
local limits = require "qhost.jinja.limits"
local members = require "qhost.jinja.members"
local operators = require "qhost.jinja.operators"
local tests = require "qhost.jinja.tests"
local values = require "qhost.jinja.values"

local compiler = {}

---@alias qhost.jinja.Scope table<string|integer, any> variables by name, and at [1] the enclosing scope
---@alias qhost.jinja.Expression fun(scope: qhost.jinja.Scope): any
---@alias qhost.jinja.Statement fun(scope: qhost.jinja.Scope, output: qhost.jinja.Output): "break"|"continue"|nil

---The bytes from `first` to `last` of the output.
---@alias qhost.jinja.Span { first: integer, last: integer }

---@class qhost.jinja.Output: string[] the parts written so far
---@field size integer
---@field watched? table<any, any> loop items whose output is wanted, each with its key in `spans`
---@field spans? table<any, qhost.jinja.Span>

---@type table<string, fun(node: qhost.jinja.Node): qhost.jinja.Expression>
local expressions = {}
---@type table<string, fun(node: qhost.jinja.Node): qhost.jinja.Statement>
local statements = {}

---@type fun(node: qhost.jinja.Node): qhost.jinja.Expression
local expression = limits.nested(function(node) return expressions[node.type](node) end)

---@param nodes qhost.jinja.Node[]
---@return qhost.jinja.Statement
local function block(nodes)
  local compiled = {}
  for i, node in ipairs(nodes) do
    limits.line = node.line
    compiled[i] = statements[node.type](node)
  end
  return function(scope, output)
    for i, node in ipairs(nodes) do
      limits.line = node.line
      limits.spend(node.cost)
      local jump = compiled[i](scope, output)
      if jump then return jump end
    end
    return nil
  end
end

---Runs statements, and returns what they write.
---@type fun(body: qhost.jinja.Statement, scope: qhost.jinja.Scope): string
local capture = limits.nested(function(body, scope)
  local output, line = { size = 0 }, limits.line
  body(scope, output)
  limits.line = line
  return table.concat(output)
end)

-- Expressions

---@param nodes qhost.jinja.Node[]
---@return fun(scope: qhost.jinja.Scope): table
local function expression_list(nodes)
  local compiled = {}
  for i, node in ipairs(nodes) do
    compiled[i] = expression(node)
  end
  return function(scope)
    local results = {}
    for i, evaluate in ipairs(compiled) do
      results[i] = evaluate(scope)
    end
    return results
  end
end

---@param node qhost.jinja.Node
---@return fun(scope: qhost.jinja.Scope): qhost.jinja.Arguments
local function argument_list(node)
  local positional, named = expression_list(node), {}
  for i, argument in ipairs(node.named) do
    named[i] = expression(argument.value)
  end
  return function(scope)
    local arguments = positional(scope)
    arguments.named = values.dict()
    for i, evaluate in ipairs(named) do
      values.put(arguments.named, node.named[i].name, evaluate(scope))
    end
    return arguments
  end
end

---An expression whose value must be defined.
---@param node qhost.jinja.Node
---@return qhost.jinja.Expression
local function defined(node)
  local evaluate = expression(node)
  local name = node.name or node.key and node.key.value
  return function(scope)
    local value = evaluate(scope)
    if value == values.undefined then
      fail("%s is undefined", name and "'" .. format.text(name) .. "'" or "a value")
    end
    return value
  end
end

---Calls a builtin, and pays for scanning its subject.
---@param builtin qhost.jinja.Builtin
---@param subject any
---@param arguments qhost.jinja.Arguments
---@return any
local function apply(builtin, subject, arguments)
  if type(subject) == "string" then limits.spend_text(#subject) end
  return builtin(subject, arguments)
end

function expressions.constant(node)
  return function() return node.value end
end

function expressions.name(node)
  local name = node.name
  return function(scope)
    while scope and scope[name] == nil do
      scope = scope[1]
    end
    if scope then return scope[name] end
    return values.undefined
  end
end

function expressions.list(node)
  local items = expression_list(node)
  return function(scope) return values.list(items(scope), node.type) end
end
expressions.tuple = expressions.list

function expressions.dict(node)
  local keys_and_values = expression_list(node)
  return function(scope)
    local dict, flat = values.dict(), keys_and_values(scope)
    for i = 1, #flat, 2 do
      values.put(dict, flat[i], flat[i + 1])
    end
    return dict
  end
end

function expressions.attribute(node)
  local object = defined(node.object)
  return function(scope) return members.attribute(object(scope), node.name) end
end

function expressions.item(node)
  local object, key = defined(node.object), expression(node.key)
  return function(scope) return members.item(object(scope), key(scope)) end
end

function expressions.slice(node)
  local object, bounds = defined(node.object), expression_list(node.bounds)
  return function(scope) return members.slice(object(scope), unpack(bounds(scope))) end
end

function expressions.call(node)
  local callee, arguments = expression(node.callee), argument_list(node.arguments)
  local what = node.callee.type == "attribute" and "method" or "function"
  return function(scope)
    local found = callee(scope)
    if values.kind(found) ~= "function" then
      fail("the %s '%s' is not supported", what, node.callee.name or "?")
    end
    return apply(found.builtin, found.subject, arguments(scope))
  end
end

-- As in Jinja, an unknown name is an error only in a branch that runs.
function expressions.filter(node)
  local builtin = (node.type == "filter" and filters or tests)[node.name]
  local operand, arguments = expression(node.operand), argument_list(node.arguments)
  return function(scope)
    if not builtin then
      limits.line = node.line
      fail("the %s '%s' is not supported", node.type, node.name)
    end
    return apply(builtin, operand(scope), arguments(scope))
  end
end
expressions.test = expressions.filter

function expressions.binary(node)
  local operand = node.operator == "~" and expression or defined
  local operator, left, right = operators[node.operator], operand(node.left), operand(node.right)
  return function(scope) return operator(left(scope), right(scope)) end
end

function expressions.comparison(node)
  local operands = {}
  for i, operand in ipairs(node) do
    operands[i] = expression(operand)
  end
  return function(scope)
    local left = operands[1](scope)
    for i, symbol in ipairs(node.operators) do
      local right = operands[i + 1](scope)
      if not operators[symbol](left, right) then return false end
      left = right
    end
    return true
  end
end

expressions["not"] = function(node)
  local operand = expression(node.operand)
  return function(scope) return not values.is_true(operand(scope)) end
end

expressions["or"] = function(node)
  local left, right, decisive = expression(node.left), expression(node.right), node.type == "or"
  return function(scope)
    local value = left(scope)
    if values.is_true(value) == decisive then return value end
    return right(scope)
  end
end
expressions["and"] = expressions["or"]

function expressions.conditional(node)
  local condition, yes, no = expression(node.condition), expression(node.yes), expression(node.no)
  return function(scope) return (values.is_true(condition(scope)) and yes or no)(scope) end
end

function expressions.capture(node)
  local body = block(node.body)
  return function(scope) return capture(body, { scope }) end
end

-- Statements

---@param node qhost.jinja.Node a name, an attribute or a tuple
---@return fun(scope: qhost.jinja.Scope, value: any)
local function assignment(node)
  if node.type == "name" then
    return function(scope, value) scope[node.name] = value end
  elseif node.type == "attribute" then
    local object = defined(node.object)
    return function(scope, value) values.put(values.expect(object(scope), "namespace"), node.name, value) end
  end
  local parts = {}
  for i, part in ipairs(node) do
    parts[i] = assignment(part)
  end
  return function(scope, value)
    local items = values.items(value)
    if #items ~= #parts then fail("can't unpack %d values into %d names", #items, #parts) end
    for i, assign in ipairs(parts) do
      assign(scope, items[i])
    end
  end
end

function statements.print(node)
  local value = expression(node.value)
  return function(scope, output)
    local text = format.text(value(scope))
    output[#output + 1], output.size = text, output.size + #text
    if output.size > limits.TEXT_BYTES then fail("the output is longer than %d bytes", limits.TEXT_BYTES) end
    limits.spend_text(#text)
  end
end

function statements.set(node)
  local assign, value = assignment(node.target), expression(node.value)
  return function(scope) assign(scope, value(scope)) end
end

function statements.jump(node)
  return function() return node.name end
end

function statements.scope(node)
  local body = block(node.body)
  return function(scope, output) return body({ scope }, output) end
end

statements["if"] = function(node)
  local conditions, bodies, otherwise = {}, {}, block(node.otherwise)
  for i, branch in ipairs(node) do
    conditions[i], bodies[i] = expression(branch.condition), block(branch.body)
  end
  return function(scope, output)
    for i, branch in ipairs(node) do
      limits.line = branch.line
      if values.is_true(conditions[i](scope)) then return bodies[i](scope, output) end
    end
    return otherwise(scope, output)
  end
end

---Runs a loop's body for one item. Of all that outermost loops write for a watched item, the longest
---stretch is its span.
---@param body qhost.jinja.Statement
---@param scope qhost.jinja.Scope
---@param output qhost.jinja.Output
---@param item any
---@return string? jump
local function run_pass(body, scope, output, item)
  local watched = output.watched
  local key = watched and watched[item]
  if not key then return body(scope, output) end
  local first, longest = output.size + 1, output.spans[key]
  output.watched = nil
  local jump = body(scope, output)
  output.watched = watched
  if output.size - first >= (longest and longest.last - longest.first or 0) then
    output.spans[key] = { first = first, last = output.size }
  end
  return jump
end

---What a loop visits: the items that meet its condition.
---@param node qhost.jinja.Node
---@return fun(scope: qhost.jinja.Scope): any[]
local function loop_items(node)
  local collection = expression(node.items)
  if not node.condition then
    return function(scope) return values.items(collection(scope)) end
  end
  local assign, condition = assignment(node.target), expression(node.condition)
  return function(scope)
    local kept, inner = {}, { scope }
    for _, item in ipairs(values.items(collection(scope))) do
      limits.spend(node.cost)
      assign(inner, item)
      if values.is_true(condition(inner)) then kept[#kept + 1] = item end
    end
    return kept
  end
end

statements["for"] = function(node)
  local assign, items_of = assignment(node.target), loop_items(node)
  local body, otherwise = block(node.body), block(node.otherwise)
  return function(scope, output)
    local items = items_of(scope)
    for index, item in ipairs(items) do
      limits.spend(4)
      local inner = { scope, loop = { kind = "loop", index = index, items = items } }
      assign(inner, item)
      if run_pass(body, inner, output, item) == "break" then break end
    end
    return #items == 0 and otherwise({ scope }, output) or nil
  end
end

function statements.macro(node)
  local body, defaults = block(node.body), {}
  for i in ipairs(node.parameters) do
    defaults[i] = expression(node.defaults[i] or { type = "constant", value = values.undefined })
  end
  local call = limits.nested(function(home, arguments)
    limits.spend(node.cost)
    local scope, bound = { home }, values.bind(arguments, node.parameters)
    for i, name in ipairs(node.parameters) do
      if bound[i] == nil then bound[i] = defaults[i](scope) end
      scope[name] = bound[i]
    end
    return capture(body, scope)
  end)
  return function(scope) scope[node.name] = values.callable(call, scope) end
end

compiler.compile = block

return compiler

-- Errors and limits. tests/python/test_jinja.py compares what is rendered with Jinja2.
local t = require "tests.lua.testing"
local template = require "qhost.jinja.template"

local function render(source) return (template.compile(source, "t"):render {}) end

local function refused(cases)
  for source, message in pairs(cases) do
    t.raises(message, render, source)
  end
end

t.test(
  "an unsupported construct is refused by name, with its line",
  function()
    refused {
      ["\n\n{% extends 'a' %}"] = "t:3: the tag 'extends' is not supported",
      ["{{ 1\n| wordwrap }}"] = "t:2: the filter 'wordwrap' is not supported",
      ["\n{{ 1 is escaped }}"] = "t:2: the test 'escaped' is not supported",
      ["{{ [].append(1) }}"] = "t:1: the method 'append' is not supported",
      ["{{ lipsum() }}"] = "the function 'lipsum' is not supported",
      ["{{ [1] | map('center') }}"] = "the filter 'center' is not supported",
      ["{{ 1 | int(base=2) }}"] = "the argument 'base' is not supported",
      ["{% for x in [] recursive %}{% endfor %}"] = "recursive loops are not supported",
      ["{{ range(*[1]) }}"] = "unpacking arguments with * or ** is not supported",
      ["{{ '%s' % 1 }}"] = "formatting a string with '%' is not supported",
      ["{% macro f() %}{{ varargs }}{% endmacro %}"] = "'varargs' is not supported",
    }
  end
)

t.test(
  "a mistake is reported with its line",
  function()
    refused {
      ["\n{% if 1 %}\n\n"] = "t:2: 'endif' is missing",
      ["{% endfor %}"] = "t:1: unexpected 'endfor'",
      ["\n{{ 'a\n\n"] = "t:2: a string is never closed",
      ["{{ a\n\n"] = "t:1: '{{' is never closed",
      ["{# a"] = "a comment is never closed",
      ["{{ 1 + }}"] = "expected an expression, got '}}'",
      ["{{ a ? b }}"] = "unexpected character '?'",
      ["{{ {1e999 - 1e999: 1} }}"] = "nan can't be a key",
      ["{{ [1, 1e999 - 1e999] | sort }}"] = "can't sort nan",
      ["{% break %}"] = "'break' is outside a loop",
      ["{% if 0 %}\n{% elif a.b %}{% endif %}"] = "t:2: 'a' is undefined",
      ["{{ 'a' + 1 }}"] = "can't apply '+' to values of type string and integer",
      ["{{ 1 // 0 }}"] = "division by zero",
      ["\n{{ raise_exception('no\27[2J') }}"] = "t:2: the template refuses this chat: no [2J",
      ["\255"] = "the template is not UTF-8",
    }
  end
)

t.test("a template reaches nothing of Lua's", function()
  t.equal(
    render("{{ os }}{{ io }}{{ _G }}{{ require }}{{ ''.rep }}{{ [].kind }}{{ {}.map }}{{ range.builtin }}"),
    ""
  )
  t.equal(render("{% set range = 1 %}{{ range }}") .. render("{{ range(2) | list }}"), "1[0, 1]")
end)

t.test("time, depth and size are bounded", function()
  local function repeated(start, step, result)
    return ("{%% set n = namespace(x=%s) %%}{%% for _ in range(90) %%}{%% set n.x = %s %%}{%% endfor %%}{{ %s }}"):format(
      start,
      step,
      result
    )
  end
  refused {
    ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"] = "steps",
    ["{{ range(10 ** 12) }}"] = "steps",
    ["{{ [] * 10 ** 12 }}"] = "steps",
    [repeated("[]", "[n.x, n.x]", "n.x == n.x[:] and n.x | string")] = "steps",
    [repeated("'a'", "n.x + n.x", "1")] = "the text is longer than",
    ["{{ 'a' * 10 ** 12 }}"] = "the text is longer than",
    ["{{ ('a' * 10 ** 5).replace('a', 'b' * 10 ** 5) }}"] = "the text is longer than",
    ["{% for _ in range(99) %}{{ 'a' * 10 ** 6 }}{% endfor %}"] = "the output is longer than",
    ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"] = "nested more than 100 deep",
    [repeated("[]", "[[n.x]]", "n.x | tojson")] = "nested more than 100 deep",
    ["{{ " .. ("("):rep(9999)] = "is never closed",
    ["{{ " .. ("("):rep(9999) .. (")"):rep(9999) .. " }}"] = "nested more than 100 deep",
    [("{% if 1 %}"):rep(9999)] = "nested more than 100 deep",
    [("a"):rep(2 ^ 20 + 1)] = "the template is longer than",
  }
  t.equal(render("{{ 1 }}"), "1")
end)

t.finish()

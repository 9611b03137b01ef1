-- The bridge, with nothing but Python's standard library.
local json = require "qhost.json"
local q = require "qhost"
local system = require "qhost.native.system"
local t = require "tests.lua.testing"
local wait_any = require("qhost.python").wait_any
local tasks = require "qhost.tasks"

system.setenv("PYTHONDONTWRITEBYTECODE", "1")
local function func(name, opts) return q.python.func("tests/fixtures/bridge.py:" .. name, opts) end
local act = func "act"

t.test("plain values go there and back", function()
  local echo, long = act:sibling "tests/fixtures/bridge.py:echo", ("é\n\0"):rep(3e5)
  t.equal(
    echo(0.1, nil, false, { a = { 1, "b" } }, long, q.python.kwargs { k = 2 ^ 53 }),
    { { 0.1, json.null, false, { a = { 1, "b" } }, long }, { k = 2 ^ 53 } }
  )
  t.equal(act:sibling "math:hypot"(3, 4), 5)
  t.equal(act:sibling "tests/fixtures/bridge.py:later"(7), 7)
  t.equal(act(nil), nil)
  local odd = act "odd"
  t.equal(
    { odd[1] ~= odd[1], odd[2].x, odd[3], odd[4] },
    { true, -math.huge, "NaN ?", "1180591620717411303425" }
  )
  t.raises("can't pass inf", echo, { math.huge })
  t.raises("it returned a set", act, "set")
end)

t.test("a worker that prints, raises or dies spoils no other call", function()
  local calls = {}
  for i, how in ipairs { "print", "raise", "a", "exit", "die", "b", "crash", "c" } do
    calls[i] = act:start(how)
  end
  t.equal(
    { calls[8]:result(), calls[6]:result(), calls[3]:result(), calls[1]:result() },
    { "c", "b", "a", "print" }
  )
  t.raises("in act\n    raise KeyError(\"lost\")\nKeyError: 'lost'", calls[2].result, calls[2])
  t.raises("SystemExit: 3", calls[4].result, calls[4])
  t.raises("its Python process ended with status 7", calls[5].result, calls[5])
  t.raises("ended by signal 11", calls[7].result, calls[7])
  t.raises(" in act", calls[7].result, calls[7])
  t.equal(func("act", { retries = 1 })("die once", t.write(t.folder() .. "/once", "")), "die once")
end)

t.test("a call that hangs times out with its traceback, and the others go on", function()
  for _, threads in ipairs { 1, 2 } do
    local f = func("act", { timeout = 1, threads = threads })
    local hung, next_call = f:start "hang", f:start "a"
    t.equal({ hung:done(), wait_any({ hung }, 0) }, { false })
    t.raises("gave no answer in 1 s\n", hung.result, hung)
    t.raises(" in act", hung.result, hung)
    t.equal({ next_call:result(), f "b" }, { "a", "b" })
  end
end)

t.test("calls run at once, on threads or in processes", function()
  local meet, got = func("meet", { threads = 8 }), {}
  tasks.run(16, function(index) got[index] = meet(index) end) -- none returns until eight have started
  t.equal({ #got, got[1], got[16] }, { 16, 1, 16 })
  local f = func("act", { workers = 2 })
  local hung = f:start "hang"
  t.equal(wait_any { hung, f:start "a" }, 2)
  f:close()
  t.raises("the function was closed", hung.result, hung)
end)

t.test("what is missing is named, with what to do", function()
  t.raises(
    "has no 'atc'; its functions are: echo, meet, later, act",
    act:sibling "tests/fixtures/bridge.py:atc"
  )
  t.raises("there is no file none.py", act:sibling "none.py:f")
  t.raises("-m pip install no_such_package`", act:sibling "no_such_package.a:f")
  t.raises("FILE.py:NAME or MODULE:NAME", q.python.func, "file.py")
  local wrapper = t.write(t.folder() .. "/python", '#!/bin/sh\npython3 "$@"; true\n') -- it stays, as a parent
  assert(os.execute("chmod +x " .. wrapper) == 0)
  system.setenv("QHOST_PYTHON", wrapper)
  t.equal(func "act" "a", "a")
  system.setenv("QHOST_PYTHON", "false")
  t.raises("ended with status 1", func "act")
  system.setenv("QHOST_PYTHON", "/no/python")
  t.raises("can't start /no/python: No such file or directory; install Python", func "act")
end)

t.finish()

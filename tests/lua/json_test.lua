local json = require "qhost.json"
local t = require "tests.lua.testing"

t.test("values survive a round trip", function()
  local text = '{"a":[1,-2.5,true,false,null],"b":{},"c":[],"d":"é\\n\\"\\\\\\u001b"}'
  t.equal(json.encode(json.decode(text)), text)
  t.equal(json.decode '"\\ud83d\\ude00"', "😀")
  t.equal(json.decode "\239\187\191 [1]\r\n", { 1 })
end)

t.test("NUL escapes are kept", function()
  t.equal(
    json.decode '{"k\\u0000":["\\u0000a\\u0000\\u0000", "\\\\u0000"]}',
    { ["k\0"] = { "\0a\0\0", "\\u0000" } }
  )
  t.equal(json.encode "a\0b", '"a\\u0000b"')
end)

t.test("integers that a number can't hold become their digits", function()
  t.equal(
    json.decode '["1 \\" 2", 9007199254740993, true, 9007199254740992, -12345678901234567890, 1e30]',
    { '1 " 2', "9007199254740993", true, 2 ^ 53, "-12345678901234567890", 1e30 }
  )
  t.equal(json.decode "1000000000000000019884624838656", 1e30)
end)

t.test("a number's literal is kept where its value loses it", function()
  local object = json.decode '{"a": [1.10, 1.5, 2e3], "id": 9007199254740993, "text": "9007199254740993"}'
  t.equal(
    { json.literal(object.a, 1), json.literal(object.a, 2), json.literal(object.a, 3) },
    { "1.10", nil, "2e3" }
  )
  object.a[1] = 7
  t.equal(json.literal(object.a, 1), nil)
  t.equal(json.encode(object), '{"a":[7,1.5,2000],"id":9007199254740993,"text":"9007199254740993"}')
end)

t.test("a large integer that a double holds is written with its digits, until it is changed", function()
  local list = json.decode "[1000000000000000000,1e18]"
  t.equal(list, { 1e18, 1e18 })
  t.equal(json.encode(list), "[1000000000000000000,1e+18]")
  list[1] = 2e18
  t.equal(json.encode(list), "[2e+18,1e+18]")
end)

t.test("numbers are short and exact", function()
  t.equal(
    json.encode { 0.1, 1 / 3, 0.1 + 0.2, 1e-5, 1e15, 1e300 },
    "[0.1,0.3333333333333333,0.30000000000000004,1e-05,1000000000000000,1e+300]"
  )
  t.equal(json.encode { 0 / 0, math.huge, -math.huge }, "[null,null,null]")
end)

t.test("errors give the position", function()
  t.raises("not valid JSON at column 7", json.decode, '["é", x]')
  t.raises("not valid JSON at line 2, column 3", json.decode, "[1,\n2 3]")
  t.raises("not valid JSON at column 3", json.decode, '"a\\uZZZZ"')
  t.raises("not valid JSON at column 4", json.decode, "[1]\0[2]")
  t.raises("not valid JSON", json.decode, "")
  t.raises("nested over 1000 deep", json.decode, ("["):rep(5000) .. ("]"):rep(5000))
  t.raises("expected a string, got nil", json.decode)
end)

t.test("what JSON can't hold is refused", function()
  local cycle, shared = {}, { 1 }
  cycle.next = { cycle }
  t.raises("contains itself", json.encode, cycle)
  t.equal(json.encode { shared, shared }, "[[1],[1]]")
  t.raises("can't encode a function", json.encode, { print })
  t.raises("must be a list or have only string keys", json.encode, { 1, nil, 3 })
  t.raises("must be a list or have only string keys", json.encode, { 1, a = 2 })
  t.equal(json.encode "a\255\195", '"a\239\191\189\239\191\189"')
end)

t.test("keys come in file order, then sorted", function()
  local object = json.decode '{"z":1,"gone":2,"a":3,"z":4}'
  object.gone, object.m, object.b = nil, 5, 6
  t.equal(json.keys(object), { "z", "a", "b", "m" })
  t.equal(object.z, 4)
  t.equal(json.encode { json.object {}, {} }, "[{},[]]")
end)

t.test("files are indented, and errors name them", function()
  local path = t.folder() .. "/a.json"
  json.write(path, { b = { 1, {} }, a = "x" })
  t.equal(t.read(path), '{\n  "a": "x",\n  "b": [\n    1,\n    []\n  ]\n}\n')
  t.raises("can't encode", json.write, path, { print })
  t.equal(json.read(path), { b = { 1, {} }, a = "x" })
  t.raises(path .. ": not valid JSON", json.read, t.write(path, "{"))
end)

t.test("long strings are read as short ones are", function()
  local long = ("aé+/"):rep(2000)
  local text = ('{"%s": ["%s", "\\\\", 1.50, "%s\\"\\u0000", "", "%s"], "b": 2}'):format(
    long,
    long,
    long,
    long
  )
  local value = json.decode(text)
  t.equal(value, { [long] = { long, "\\", 1.5, long .. '"\0', "", long }, b = 2 })
  t.equal(json.literal(value[long], 3), "1.50")
  t.raises("at column 8006", json.decode, '["' .. long .. '", ?]')
  for _, faulty in ipairs { '["' .. long, '["' .. long .. '\0"]', '"' .. long .. '"\0', '"' .. long .. '\\x"' } do
    t.raises("not valid JSON", json.decode, faulty)
  end
end)

t.finish()

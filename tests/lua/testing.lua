-- The harness of the Lua tests: `t.test(name, body)` for each case, then `t.finish()`.
local t = {}
local passed, failed, skipped, folders = 0, 0, 0, {}
local Skip = {}

-- Ends the test, which then counts as neither passed nor failed.
function t.skip(reason) error(setmetatable({ reason = reason }, Skip)) end

function t.test(name, body)
  local ok, message = xpcall(body, debug.traceback)
  if ok then
    passed = passed + 1
  elseif getmetatable(message) == Skip then
    skipped = skipped + 1
    print(("skipped %s: %s"):format(name, message.reason))
  else
    failed = failed + 1
    print(("FAILED %s\n%s"):format(name, tostring(message)))
  end
end

-- Compares tables by content, and numbers to within `tolerance`. Returns the first difference.
local function difference(got, want, tolerance, path)
  if type(got) == "table" and type(want) == "table" then
    for _, side in ipairs { want, got } do
      for key in pairs(side) do
        local found = difference(got[key], want[key], tolerance, ("%s[%s]"):format(path, tostring(key)))
        if found then return found end
      end
    end
    return nil
  end
  if got == want then return nil end
  if type(got) == "number" and type(want) == "number" and math.abs(got - want) <= tolerance then
    return nil
  end
  return ("%s is %q, expected %q"):format(path, tostring(got), tostring(want))
end

function t.near(got, want, tolerance)
  local found = difference(got, want, tolerance, "value")
  if found then error(found, 2) end
end

function t.equal(got, want) return t.near(got, want, 0) end

-- `body(...)` must raise an error that contains `text`.
function t.raises(text, body, ...)
  local ok, message = pcall(body, ...)
  if ok then error(("no error, expected %q"):format(text), 2) end
  if not tostring(message):find(text, 1, true) then
    error(("error is %q, expected %q"):format(tostring(message), text), 2)
  end
end

-- An empty folder that lasts until t.finish().
function t.folder()
  local pipe = assert(io.popen("mktemp -d"))
  folders[#folders + 1] = assert(pipe:read("*l"))
  pipe:close()
  return folders[#folders]
end

function t.write(path, bytes)
  local file = assert(io.open(path, "wb"))
  assert(file:write(bytes))
  file:close()
  return path
end

function t.read(path)
  local file = assert(io.open(path, "rb"))
  local bytes = file:read("*a")
  file:close()
  return bytes
end

function t.finish()
  for _, folder in ipairs(folders) do
    os.execute("rm -rf '" .. folder:gsub("'", [['\'']]) .. "'")
  end
  print(("%d passed, %d failed, %d skipped"):format(passed, failed, skipped))
  os.exit(failed == 0 and passed > 0 and 0 or 1, true)
end

return t

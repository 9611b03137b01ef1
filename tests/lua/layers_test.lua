-- The library's packages form layers: no chain of requires leads from a package back to itself.
-- They, and the C folders, also keep to the picture in docs/architecture.md.
local files = require "qhost.files"
local t = require "tests.lua.testing"
local tables = require "qhost.tables"

-- A package is a file or a folder in lua/qhost/. `require "qhost"` is init.lua.
local function add_requires(graph, package, path)
  if files.is_folder(path) then
    for _, name in ipairs(files.list(path)) do
      add_requires(graph, package, path .. "/" .. name)
    end
  elseif path:find "%.lua$" then
    for module in t.read(path):gsub("%-%-[^\n]*", ""):gmatch 'require[ (]+"(qhost[%w_.]*)"' do
      local needed = module:match "^qhost%.([^.]+)" or "init"
      if needed ~= package and needed ~= "native" then graph[package][needed] = path end
    end
  end
end

local function read_graph(folder)
  local graph = {}
  for _, name in ipairs(files.list(folder)) do
    local package = name:gsub("%.lua$", "")
    graph[package] = graph[package] or {}
    add_requires(graph, package, folder .. "/" .. name)
  end
  return graph
end

local function find_cycle(graph)
  local path, place, cleared = {}, {}, {}
  local function visit(package)
    if cleared[package] then return nil end
    if place[package] then return table.concat(path, ", ", place[package]) end
    place[package] = #path + 1
    for _, needed in ipairs(tables.sorted_keys(graph[package] or {})) do
      path[place[package]] = ("%s needs %s"):format(graph[package][needed], needed)
      local cycle = visit(needed)
      if cycle then return cycle end
    end
    path[place[package]], cleared[package] = nil, true
  end
  for _, package in ipairs(tables.sorted_keys(graph)) do
    local cycle = visit(package)
    if cycle then return cycle end
  end
end

t.test("the require graph has no cycle", function() t.equal(find_cycle(read_graph "lua/qhost"), nil) end)

t.test("a cycle would be found", function()
  local graph = read_graph "lua/qhost"
  graph.model.run = "new.lua"
  assert(find_cycle(graph):find("new.lua needs run", 1, true))
end)

-- The picture's line for each name that is indented under `folder`. "..." stands for those that it leaves out.
local function read_picture(folder)
  local picture, lines, count = t.read("docs/architecture.md"):match "```text\n(.-)```", {}, 0
  for names in picture:match("\n" .. folder .. "/[^\n]*(.-\n)%S"):gmatch "\n  (.-)  " do
    count = count + 1
    for name in names:gmatch "[^, ]+" do
      lines[name] = count
    end
  end
  return lines
end

local function against_picture(graph, lines)
  local faults = {}
  for _, name in ipairs(tables.sorted_keys(lines)) do
    if name ~= "..." and not graph[name] then faults[#faults + 1] = name .. " doesn't exist" end
  end
  local function line(name) return assert(lines[name] or lines["..."], name .. " isn't in the picture") end
  for _, name in ipairs(tables.sorted_keys(graph)) do
    local own = line(name)
    for needed, path in pairs(graph[name]) do
      if line(needed) < own then faults[#faults + 1] = ("%s needs %s"):format(path, needed) end
    end
  end
  return table.concat(faults, ", ")
end

t.test("the requires keep to the picture", function()
  local graph, lines = read_graph "lua/qhost", read_picture "lua/qhost"
  t.equal(against_picture(graph, lines), "")
  graph.files.data = "new.lua"
  t.equal(against_picture(graph, lines), "new.lua needs data")
end)

-- Lua's headers count as host/bind's.
local function add_includes(needs, path)
  for _, name in ipairs(files.is_folder(path) and files.list(path) or {}) do
    add_includes(needs, path .. "/" .. name)
  end
  for header in (files.is_folder(path) and "" or t.read(path)):gmatch '#include [<"](.-)[>"]' do
    local needed = header:match "^host/(.-)/" or (header:find "^lua" or header == "lauxlib.h") and "bind"
    if needed then needs[needed] = path end
  end
  return needs
end

t.test("the includes keep to the picture", function()
  local graph, lines = {}, read_picture "host"
  for _, name in ipairs(files.list "host") do
    graph[name] = add_includes({}, "host/" .. name)
  end
  t.equal(against_picture(graph, lines), "")
  t.equal(next(add_includes({}, "kernels")), nil)
  add_includes(graph.model, "host/train")
  assert(against_picture(graph, lines):find "needs adapter")
end)

local function read_sources(sources, path)
  for _, name in ipairs(files.is_folder(path) and files.list(path) or {}) do
    read_sources(sources, path .. "/" .. name)
  end
  if path:find "%.lua$" then sources[#sources + 1] = t.read(path) end
  return sources
end

-- A field belongs to the package that declares it.
t.test("no package reads the private fields of another's objects", function()
  local foreign = {}
  for _, package in ipairs(files.list "lua/qhost") do
    local whole = table.concat(read_sources({}, "lua/qhost/" .. package), "\n")
    for field in whole:gsub("%-%-[^\n]*", ""):gmatch "[%w_%]%)]%.(_%l[%w_]*)" do
      if not whole:find("@field [%a ]*" .. field .. "%f[^%w_]") then
        foreign[#foreign + 1] = ("%s reads %s"):format(package, field)
      end
    end
  end
  t.equal(table.concat(foreign, ", "), "")
end)

t.finish()

-- The library's packages form layers: no chain of requires leads from a package back to itself.
local files = require "qhost.files"
local inspect = require "qhost.inspect"
local t = require "tests.lua.testing"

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
    for _, needed in ipairs(inspect.sorted_keys(graph[package] or {})) do
      path[place[package]] = ("%s needs %s"):format(graph[package][needed], needed)
      local cycle = visit(needed)
      if cycle then return cycle end
    end
    path[place[package]], cleared[package] = nil, true
  end
  for _, package in ipairs(inspect.sorted_keys(graph)) do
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

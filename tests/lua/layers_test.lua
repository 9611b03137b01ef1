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

t.finish()

-- Models from the Hugging Face hub, kept in its standard cache.
local Cache = require "qhost.hub.cache"
local Remote = require "qhost.hub.remote"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local progress = require "qhost.progress"
local settings = require "qhost.hub.settings"

local hub = {}

local CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
local QUANTIZATION = "hf_quant_config.json"
local OPTIONAL_FILES = {
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "additional_chat_templates/tool_use.jinja",
}

---@alias qhost.ModelPart "config"|"tokenizer" what to fetch short of the weights

---Whether `path` stays inside the folder that it is joined to.
---@param path string
---@return boolean
local function stays_inside(path) return not (path:find "[%c\\]" or ("/" .. path .. "/"):find "/%.?%.?/") end

---@param name string an owner's or a model's
---@return boolean
local function is_name(name)
  return #name <= 96
    and not (
      name:find "[^%w_.-]"
      or name:find "^[.-]"
      or name:find "[.-]$"
      or name:find "%-%-"
      or name:find "%.%."
    )
end

---@param id any
---@return string? model "owner/name", or nil if `id` is no hub id
---@return string revision
local function parse_id(id)
  local owner, name, rest = (type(id) == "string" and id or ""):match "^([^/@]+)/([^@]+)(.*)$"
  local revision = (rest or ""):match "^@(.*)" or "main"
  return owner and is_name(owner) and is_name(name) and stays_inside(revision) and owner .. "/" .. name or nil,
    revision
end

---Whether `text` has the form "owner/name" or "owner/name@revision". A relative path may have it too.
---@param text any
---@return boolean
function hub.is_id(text) return parse_id(text) ~= nil end

---The files that hold the weights, by the index in `snapshot`.
---@param snapshot string
---@return string[]
local function shard_names(snapshot)
  local index = json.read(snapshot .. "/" .. INDEX)
  local weight_map, names = type(index) == "table" and index.weight_map, {}
  if type(weight_map) ~= "table" or not next(weight_map) then error(INDEX .. " has no weight_map", 0) end
  for _, name in pairs(weight_map) do
    if not (type(name) == "string" and stays_inside(name) and name:find "%.safetensors$") then
      fail("%s names %s, which is not a safetensors file inside the model", INDEX, json.encode(name))
    end
    names[name] = true
  end
  return json.keys(names)
end

---The revision's snapshot, if the cache has its config and all its weights.
---@param cache qhost.hub.Cache
---@param revision string
---@return string?
local function complete_snapshot(cache, revision)
  local commit = cache:commit_of(revision)
  if not commit then return nil end
  local snapshot = cache:snapshot(commit)
  local function has(name) return files.exists(snapshot .. "/" .. name) end
  for _, name in ipairs(has(INDEX) and not has(WEIGHTS) and shard_names(snapshot) or { WEIGHTS }) do
    if not has(name) then return nil end
  end
  return has(CONFIG) and snapshot or nil
end

---@param remote qhost.hub.Remote
---@param commit string
---@param name string
---@return qhost.hub.File? file nil if the model has no such file
local function describe(remote, commit, name)
  local file, failure = remote:describe(commit, name)
  if failure then error(failure, 0) end
  if file then file.commit = commit end
  return file
end

---@param remote qhost.hub.Remote
---@param cache qhost.hub.Cache
---@param wanted qhost.hub.File[]
local function fetch(remote, cache, wanted)
  local total = cache:lacking(wanted)
  local line =
    progress.new("downloading " .. (#wanted == 1 and wanted[1].name or #wanted .. " shards"), total)
  function remote.on_wait()
    local done = math.max(total - cache:lacking(wanted), 0)
    line:update(done, ("%.0f MB"):format(done / 1e6))
  end
  remote.each(wanted, function(file) cache:add(file, remote) end)
  remote.on_wait = nil
  line:finish()
end

---Adds one small file to a commit's snapshot.
---@param remote qhost.hub.Remote
---@param cache qhost.hub.Cache
---@param commit string
---@param name string
---@return boolean found false if the model has no such file
local function add_file(remote, cache, commit, name)
  if files.exists(cache:snapshot(commit) .. "/" .. name) then return true end
  local file = describe(remote, commit, name)
  if file then fetch(remote, cache, { file }) end
  return file ~= nil
end

---The files of weights that the snapshot lacks.
---@param remote qhost.hub.Remote
---@param cache qhost.hub.Cache
---@param commit string
---@return qhost.hub.File[]
local function missing_weights(remote, cache, commit)
  local snapshot = cache:snapshot(commit)
  if files.exists(snapshot .. "/" .. WEIGHTS) then return {} end
  local missing = { describe(remote, commit, WEIGHTS) }
  if missing[1] then return missing end
  if not add_file(remote, cache, commit, INDEX) then fail("it has neither %s nor %s", WEIGHTS, INDEX) end
  local names = {}
  for _, name in ipairs(shard_names(snapshot)) do
    names[#names + 1] = not files.exists(snapshot .. "/" .. name) and name or nil
  end
  remote.each(
    names,
    function(name, i)
      missing[i] = describe(remote, commit, name)
        or fail("%s names %s, which the hub doesn't have", INDEX, name)
    end
  )
  return missing
end

---Fetches the weights last, so that a snapshot that has them is complete.
---@param remote qhost.hub.Remote
---@param cache qhost.hub.Cache
---@param commit string
---@param only? qhost.ModelPart
---@param check? fun(folder: string)
local function fill_snapshot(remote, cache, commit, only, check)
  if not add_file(remote, cache, commit, CONFIG) then error("the hub has no " .. CONFIG .. " for it", 0) end
  add_file(remote, cache, commit, QUANTIZATION)
  if only == "config" then return end
  for _, name in ipairs(OPTIONAL_FILES) do
    add_file(remote, cache, commit, name)
  end
  if only then return end
  local missing = missing_weights(remote, cache, commit)
  if #missing == 0 then return end
  if check then check(cache:snapshot(commit)) end
  cache:check_room(missing)
  fetch(remote, cache, missing)
end

---@param model string
---@param revision string
---@param only? qhost.ModelPart
---@param check? fun(folder: string)
---@return string snapshot
local function download(model, revision, only, check)
  local cache = Cache.open(model)
  local cached = complete_snapshot(cache, revision)
  if settings.is_offline() then
    return cached or fail "HF_HUB_OFFLINE is set, and the cache lacks all or part of it"
  end

  local remote = Remote.open(model)
  local config, failure = remote:describe(revision, CONFIG, cached ~= nil)
  local filled, problem = true, nil
  if config then
    filled, problem = pcall(fill_snapshot, remote, cache, config.commit, only, check)
  end
  remote:close()
  if not filled then
    collectgarbage() -- releases the locks of the interrupted downloads
    error(problem, 0)
  end
  -- Only now, so that the previous snapshot serves until then.
  if config and not only then cache:set_commit(revision, config.commit) end
  if config then return cache:snapshot(config.commit) end

  failure = failure or ("the hub has no such model, or it has no " .. CONFIG)
  if not cached then error(failure, 0) end
  progress.sayf("using the cached %s: %s", model, failure)
  return cached
end

---Fetches the files that qhost reads, unless the cache has them, and returns their folder.
---@param id string "owner/name" or "owner/name@revision"
---@param only? qhost.ModelPart
---@param check? fun(folder: string) called before any weights are fetched, when all the other files are there
---@return string
function hub.download(id, only, check)
  local model, revision = parse_id(id)
  if not model then fail("'%s' is not a hub id, as in owner/name or owner/name@revision", tostring(id)) end
  local ok, result = pcall(download, model, revision, only, check)
  if not ok then fail("can't download %s: %s", id, tostring(result)) end
  return result
end

return hub

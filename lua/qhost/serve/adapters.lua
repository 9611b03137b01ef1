-- The server's adapters: those that are loaded, those that were uploaded, and where one may be loaded from.
local exchange = require "qhost.serve.exchange"
local files = require "qhost.files"
local native = require "qhost.native.listener"
local peft = require "qhost.model.peft"
local tables = require "qhost.tables"

local adapters = {}

local CONFIG_BYTES = 16 * 2 ^ 20 -- it may list every expert's modules
local SPARE_UPLOADS = 4 -- kept beyond those that can be loaded

---@class qhost.ServedAdapter
---@field name string
---@field path string as the client gave it
---@field policy qhost.Policy
---@field users integer a reference count: its requests, plus one while it is loaded
---@field upload? qhost.Upload

---@class qhost.Upload
---@field name string
---@field users integer the transfers into it, and the adapters that were loaded from it

---@class qhost.ServedAdapters
---@field loaded table<string, qhost.ServedAdapter>
---@field private model qhost.Model
---@field private limits qhost.ServeSettings
---@field private folder? string the user's, without links
---@field private upload_folder? string it exists only while there are uploads
---@field private uploads qhost.Upload[] the oldest first
---@field private resident integer adapters in memory; an unloaded one stays until its requests end
local Adapters = {}
Adapters.__index = Adapters

---@param model qhost.Model
---@param folder? string
---@param limits qhost.ServeSettings
---@return qhost.ServedAdapters
function adapters.new(model, folder, limits)
  local self = { model = model, limits = limits, loaded = {}, uploads = {}, resident = 0 }
  self.folder = folder and native.real_path(folder)
  return setmetatable(self, Adapters)
end

---@private
---@param name string
---@return qhost.Upload?
---@return integer? place
function Adapters:find_upload(name)
  for place, upload in ipairs(self.uploads) do
    if upload.name == name then return upload, place end
  end
end

---@private
---@param upload qhost.Upload
function Adapters:remove_upload(upload)
  table.remove(self.uploads, select(2, self:find_upload(upload.name)))
  files.remove(self.upload_folder .. "/" .. upload.name)
  if #self.uploads == 0 then self:remove_uploads() end
end

function Adapters:remove_uploads()
  if self.upload_folder then files.remove(self.upload_folder) end
  self.upload_folder, self.uploads = nil, {}
end

---A client that died between uploading and loading must not fill the disk.
---@private
function Adapters:make_room_for_upload()
  if #self.uploads < self.limits.max_adapters + SPARE_UPLOADS then return end
  for _, upload in ipairs(self.uploads) do
    if upload.users == 0 then return self:remove_upload(upload) end
  end
  exchange.refuse(503, "too many uploads are in progress")
end

---Uploads have a folder of their own, so they can neither replace nor delete a user's files.
---@private
---@param name string
---@return qhost.Upload
function Adapters:add_upload(name)
  if self.folder and files.exists(self.folder .. "/" .. name) then
    exchange.refuse(409, ("the adapters' folder already has '%s'; upload under another name"):format(name))
  end
  self:make_room_for_upload()
  local prefix = self.folder and self.folder .. "/.uploads-"
    or (os.getenv "TMPDIR" or "/tmp") .. "/qhost-uploads-"
  self.upload_folder = self.upload_folder or native.make_private_folder(prefix)
  files.make_folder(self.upload_folder .. "/" .. name)
  table.insert(self.uploads, { name = name, users = 0 })
  return self.uploads[#self.uploads]
end

local drafts = 0

---Streams the request's body into one of an adapter's two files, which appears whole or not at all.
---@param request qhost.Exchange
---@param name string
---@param file string with its leading slash
function Adapters:receive(request, name, file)
  if not name:find "^[%w_-][%w._-]*$" or #name > 128 then
    exchange.refuse(400, "an upload's name is up to 128 of A-Z a-z 0-9 . _ -, and doesn't start with a dot")
  end
  if file ~= peft.CONFIG and file ~= peft.TENSORS then
    exchange.refuse(404, "an adapter's files are adapter_config.json and adapter_model.safetensors")
  end
  local upload = self:find_upload(name) or self:add_upload(name)
  drafts, upload.users = drafts + 1, upload.users + 1
  local path = self.upload_folder .. "/" .. name .. file
  local draft = ("%s.%d.part"):format(path, drafts)
  request:defer(function()
    upload.users = upload.users - 1
    files.remove(draft)
  end)
  local function check(ok, failure)
    if not ok then exchange.refuse(507, "can't store the upload: " .. failure) end
    return ok
  end
  local stream = check(io.open(draft, "wb"))
  request:defer(function() return io.type(stream) == "file" and stream:close() end)
  local limit = file == peft.CONFIG and CONFIG_BYTES or math.floor(self.limits.max_upload_gib * 2 ^ 30)
  request:read(limit, function(part) check(stream:write(part)) end)
  check(stream:close())
  files.rename(draft, path)
end

---The folder that a client means. The answer is the same whether or not something outside exists.
---@private
---@param path string
---@return string
function Adapters:resolve(path)
  if not self.folder then
    exchange.refuse(
      400,
      ("nothing was uploaded as '%s', and the server has no --adapters folder"):format(path)
    )
  end
  local root = self.folder:gsub("/$", "") .. "/"
  local folder = path:find "^/" and path or root .. path
  for _, file in ipairs { "", peft.CONFIG, peft.TENSORS } do
    if ((native.real_path(folder .. file) or "") .. "/"):sub(1, #root) ~= root then
      exchange.refuse(
        400,
        ("'%s' is neither an upload nor an adapter inside the adapters' folder"):format(path)
      )
    end
  end
  return assert(native.real_path(folder))
end

---Loads a folder that the server's own user chose.
---@param name string
---@param folder string
---@return qhost.ServedAdapter
function Adapters:add(name, folder)
  self.loaded[name] = { name = name, path = folder, policy = self.model:lora { from = folder }, users = 1 }
  self.resident = self.resident + 1
  return self.loaded[name]
end

---@param name string
---@param path string an upload's name, or a path in the adapters' folder
function Adapters:load(name, path)
  if self.loaded[name] then exchange.refuse(400, ("the adapter '%s' is already loaded"):format(name)) end
  if self.resident >= self.limits.max_adapters then
    local is_draining = #self:names() < self.resident
    local message = "the server holds its limit of %d adapters (max_adapters); unload one"
    exchange.refuse(is_draining and 503 or 400, message:format(self.limits.max_adapters))
  end
  local upload = self:find_upload(path)
  local ok, adapter =
    pcall(self.add, self, name, upload and self.upload_folder .. "/" .. path or self:resolve(path))
  if not ok then
    collectgarbage() -- frees the device memory of the half-made adapter
    exchange.refuse(400, tostring(adapter))
  end
  adapter.path, adapter.upload = path, upload
  if upload then upload.users = upload.users + 1 end
end

---@private
---@param adapter qhost.ServedAdapter
function Adapters:release(adapter)
  adapter.users = adapter.users - 1
  if adapter.users > 0 then return end
  self.resident = self.resident - 1
  adapter.policy:close()
end

---The name is free at once. Requests that have the adapter finish with it.
---@param name string
function Adapters:unload(name)
  local adapter = self.loaded[name] or exchange.refuse(400, ("the adapter '%s' isn't loaded"):format(name))
  self.loaded[name] = nil
  self:release(adapter)
  local upload = adapter.upload
  if not upload then return end
  upload.users = upload.users - 1
  if upload.users == 0 then self:remove_upload(upload) end
end

---A loaded adapter, which stays in memory until the request ends.
---@param request qhost.Exchange
---@param name string
---@return qhost.Policy
function Adapters:borrow(request, name)
  local adapter = self.loaded[name] or exchange.refuse(400, ("the adapter '%s' isn't loaded"):format(name))
  adapter.users = adapter.users + 1
  request:defer(function() self:release(adapter) end)
  return adapter.policy
end

---@return string[] names sorted
function Adapters:names() return tables.sorted_keys(self.loaded) end

return adapters

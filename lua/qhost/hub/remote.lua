-- One model on the hub. A file is at ENDPOINT/MODEL/resolve/REVISION/NAME: the headers give its commit and
-- hash, and a large file redirects to a storage host.
local files = require "qhost.files"
local http = require "qhost.native.http"
local settings = require "qhost.hub.settings"
local system = require "qhost.native.system"

local MAX_REDIRECTS, ATTEMPTS = 10, 3

---@class qhost.hub.File
---@field name string
---@field commit string
---@field etag string git's SHA-1 of a small file, or the SHA-256 of a large one
---@field size? number

---@class qhost.hub.Remote
---@field package model string
---@field package endpoint string
---@field package token? string
---@field package client qhost.HttpClient
local Remote = {}
Remote.__index = Remote

---@param model string "owner/name"
---@return qhost.hub.Remote
function Remote.open(model)
  local remote =
    { model = model, endpoint = settings.endpoint(), token = settings.token(), client = http.open() }
  return setmetatable(remote, Remote)
end

function Remote:close() self.client:close() end

---@param url string
---@return string?
local function origin(url) return url:lower():match "^[^/]*//[^/?#]*" end

---@param character string
---@return string
local function percent_encode(character) return ("%%%02X"):format(character:byte()) end

---Whether the same request may succeed later.
---@param response qhost.HttpResponse
---@return boolean
local function is_transient(response)
  local status = response.status
  return status == 0 or status == 408 or status == 429 or status >= 500
end

---Sends a request and follows its redirects. The token goes to the endpoint's own origin, and nowhere else.
---@param revision string
---@param name string
---@param path? string
---@param on_progress? fun(file_size: number)
---@return qhost.HttpResponse
function Remote:send(revision, name, path, on_progress)
  local place = revision:gsub("[^%w._-]", percent_encode) .. "/" .. name:gsub("[^%w._/-]", percent_encode)
  local url = ("%s/%s/resolve/%s"):format(self.endpoint, self.model, place)
  local described = {} -- the hub's own headers, which the hosts that it redirects to don't repeat
  for _ = 0, MAX_REDIRECTS do
    local token = origin(url) == origin(self.endpoint) and self.token or nil
    local request = { url = url, token = token, path = path, stall_seconds = settings.stall_seconds() }
    local response = self.client:send(request, on_progress or function() end)
    for _, header in ipairs { "x-repo-commit", "x-linked-etag", "x-linked-size" } do
      described[header] = described[header] or response.headers[header]
      response.headers[header] = described[header]
    end
    if not response.redirect or (not path and described["x-linked-size"]) then return response end
    url = response.redirect
  end
  return { status = 0, headers = {}, failure = "too many redirects" }
end

---Why a request failed. The server's own words are left out, since they could repeat the token.
---@param response qhost.HttpResponse
---@return string
function Remote:explain(response)
  local status, code = response.status, response.headers["x-error-code"]
  if response.failure then return response.failure end
  if code == "RevisionNotFound" then return "the model has no such revision" end
  if status ~= 401 and status ~= 403 and code ~= "RepoNotFound" then
    return ("the hub answered with HTTP status %d"):format(status)
  end
  local cause = code == "GatedRepo" and "the model is gated" or "the hub has no such model, or it is private"
  return ("%s (HTTP status %d); %s"):format(
    cause,
    status,
    self.token and "check that your token may read it" or "set HF_TOKEN if you have access"
  )
end

---@param name string
---@param response qhost.HttpResponse
---@return qhost.hub.File? file nil unless the commit and the hash are there, and can be file names
local function parse_description(name, response)
  local headers = response.headers
  local commit = (headers["x-repo-commit"] or ""):match("^" .. ("%x"):rep(40) .. "$")
  local etag = (headers["x-linked-etag"] or headers.etag or ""):gsub("^W/", ""):match '^"?(%w[%w-]*)"?$'
  local size = (headers["x-linked-size"] or headers["content-length"] or ""):match "^%d+$"
  return commit and etag and { name = name, commit = commit, etag = etag, size = tonumber(size) }
end

---Asks what a file is, without fetching it.
---@param revision string
---@param name string
---@param attempts? integer
---@return qhost.hub.File? file
---@return string? failure nil if the model simply has no such file
function Remote:describe(revision, name, attempts)
  local response = self:send(revision, name)
  for pause = 1, (attempts or ATTEMPTS) - 1 do
    if not is_transient(response) then break end
    system.sleep(pause)
    response = self:send(revision, name)
  end
  local status, code = response.status, response.headers["x-error-code"]
  if status == 404 and (code == nil or code == "EntryNotFound") then return nil end
  if status ~= 200 and not response.redirect then return nil, self:explain(response) end
  local file = parse_description(name, response)
  if file then return file end
  return nil, ("the answer for %s has no valid commit and hash; check HF_ENDPOINT and any proxy"):format(name)
end

---Completes the file at `path`, going on for as long as attempts get further.
---@param file qhost.hub.File
---@param path string
---@param on_progress fun(file_size: number)
function Remote:fetch(file, path, on_progress)
  local failures, furthest = 0, files.size(path) or 0
  while true do
    local response = self:send(file.commit, file.name, path, on_progress)
    -- 416: nothing lies beyond what the file already holds.
    if response.status == 200 or response.status == 206 or response.status == 416 then return end
    local size = files.size(path) or 0
    failures, furthest = size > furthest and 0 or failures + 1, math.max(size, furthest)
    if failures == ATTEMPTS or not is_transient(response) then
      error(("%s: %s"):format(file.name, self:explain(response)), 0)
    end
    system.sleep(failures)
  end
end

return Remote

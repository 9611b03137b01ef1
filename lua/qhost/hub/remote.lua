-- One model on the hub. A file is at ENDPOINT/MODEL/resolve/REVISION/NAME: the headers give its commit and
-- hash, and a large file redirects to a storage host.
local fail = require "qhost.fail"
local files = require "qhost.files"
local http = require "qhost.http"
local progress = require "qhost.progress"
local settings = require "qhost.hub.settings"
local system = require "qhost.native.system"
local tasks = require "qhost.tasks"

local MAX_REDIRECTS, ATTEMPTS = 10, 3
local RATE_LIMITED_ATTEMPTS, LONGEST_PAUSE = 6, 600
local AT_ONCE = 8 -- files, as in huggingface_hub

---@class qhost.hub.File
---@field name string
---@field commit string
---@field etag string git's SHA-1 of a small file, or the SHA-256 of a large one
---@field size? number

---@class qhost.hub.Remote
---@field package model string
---@field package endpoint string
---@field package token? string
---@field package client qhost.http.Client
---@field package wait_any fun(list: any, seconds: number) handles replies for up to that long
---@field package has_reply? boolean since wait_any began
---@field on_wait? function is called now and then while requests are under way
local Remote = {}
Remote.__index = Remote

---@param model string "owner/name"
---@return qhost.hub.Remote
function Remote.open(model)
  local client = http.client()
  local self = { model = model, endpoint = settings.endpoint(), token = settings.token(), client = client }
  function self.wait_any(_, seconds)
    if self.on_wait then self.on_wait() end
    local deadline = system.clock() + seconds
    self.has_reply = false
    client:poll()
    client:wait(function() return self.has_reply end, seconds)
    if not self.has_reply then system.sleep(math.max(deadline - system.clock(), 0)) end
  end
  return setmetatable(self, Remote)
end

function Remote:close() self.client:close() end

---@param self qhost.hub.Remote
---@param is_done fun(): boolean
local function await(self, is_done)
  tasks.await { done = is_done, wait_any = self.wait_any }
  while not is_done() do
    self.wait_any(nil, 0.1)
  end
end

---Sleeps, while the other files go on.
---@param seconds number
function Remote:pause(seconds)
  local deadline = system.clock() + seconds
  await(self, function() return system.clock() >= deadline end)
end

---Calls `work` for each item, and lets several of them wait for the hub at once.
---@generic T
---@param items T[]
---@param work fun(item: T, index: integer)
function Remote.each(items, work)
  local taken = 0
  tasks.run(math.min(#items, AT_ONCE), function()
    while taken < #items do
      taken = taken + 1
      work(items[taken], taken)
    end
  end)
end

---@param url string
---@return string?
local function origin(url) return url:lower():match "^[^/]*//[^/?#]*" end

---@param character string
---@return string
local function percent_encode(character) return ("%%%02X"):format(character:byte()) end

---Waits before another attempt, if one may help.
---@param self qhost.hub.Remote
---@param response qhost.http.Response
---@param failures integer in a row
---@return boolean should_retry
local function wait_to_retry(self, response, failures)
  local is_limited = response.status == 429
  if not response.is_transient or failures >= (is_limited and RATE_LIMITED_ATTEMPTS or ATTEMPTS) then
    return false
  end
  -- The hub's own header is as in `RateLimit: "resolvers";r=0;t=55`, where t is the seconds until a reset.
  local reset = is_limited and tonumber((response.headers.ratelimit or ""):match ";%s*t=(%d+)") or 0
  local asked = math.min(math.max(response.retry_after, reset), LONGEST_PAUSE)
  if asked > 0 then progress.sayf("the hub asks for a pause of %d s", asked) end
  self:pause(math.max(asked, is_limited and 2 ^ (failures - 1) or failures))
  return true
end

---Sends a request and follows its redirects. The token goes to the endpoint's own origin, and nowhere else.
---@param revision string
---@param name string
---@param path? string
---@return qhost.http.Response
function Remote:send(revision, name, path)
  local place = revision:gsub("[^%w._-]", percent_encode) .. "/" .. name:gsub("[^%w._/-]", percent_encode)
  local url = ("%s/%s/resolve/%s"):format(self.endpoint, self.model, place)
  local described = {} -- the hub's own headers, which the hosts that it redirects to don't repeat
  for _ = 0, MAX_REDIRECTS do
    local token = origin(url) == origin(self.endpoint) and self.token or nil
    local request = { url = url, token = token, method = path and "GET" or "HEAD", download = path }
    request.timeout, request.stall_timeout = 1e6, settings.stall_seconds()
    local response
    self.client:start(request, function(ended)
      response, self.has_reply = ended, true
    end)
    await(self, function() return response ~= nil end)
    for _, header in ipairs { "x-repo-commit", "x-linked-etag", "x-linked-size" } do
      described[header] = described[header] or response.headers[header]
      response.headers[header] = described[header]
    end
    if not response.redirect or (not path and described["x-linked-size"]) then return response end
    url = response.redirect
  end
  error(name .. ": too many redirects", 0)
end

---Why a request failed. The server's own words are left out, since they could repeat the token.
---@param response qhost.http.Response
---@return string
function Remote:explain(response)
  local status, code = response.status, response.headers["x-error-code"]
  if response.cause then return response.cause end
  if status == 429 then
    return "the hub limits this address's requests (HTTP status 429); HF_TOKEN raises the limit"
  end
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
---@param response qhost.http.Response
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
---@param only_once? boolean
---@return qhost.hub.File? file
---@return string? failure nil if the model simply has no such file
function Remote:describe(revision, name, only_once)
  local response, failures = self:send(revision, name), 1
  while not only_once and wait_to_retry(self, response, failures) do
    response, failures = self:send(revision, name), failures + 1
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
function Remote:fetch(file, path)
  local failures, furthest = 0, files.size(path) or 0
  while true do
    local response = self:send(file.commit, file.name, path)
    -- 416: nothing lies beyond what the file already holds.
    if response.status == 200 or response.status == 206 or response.status == 416 then return end
    local size = files.size(path) or 0
    failures, furthest = size > furthest and 0 or failures + 1, math.max(size, furthest)
    if not wait_to_retry(self, response, failures) then fail("%s: %s", file.name, self:explain(response)) end
  end
end

return Remote

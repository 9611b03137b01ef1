-- One rollout server: what kind it is, whether it is up, and which adapters it holds.
local apis = require "qhost.rollout.apis"
local http = require "qhost.http"
local progress = require "qhost.progress"
local request = require "qhost.rollout.request"
local tables = require "qhost.tables"

local server = {}

local CONTROL_TIMEOUT = 60 -- seconds, for the calls that move no weights and generate nothing
local LONGEST_PAUSE = 10 -- between tries at a server that is down

---@class qhost.rollout.Link what the servers of one fleet share
---@field client qhost.http.Client
---@field token? string
---@field admin_token? string for SGLang's loading and unloading, if that differs
---@field timeout number
---@field kind? string of every server, if it is forced
---@field vocab_size integer
---@field refusal fun(api: qhost.rollout.Api): string?
---@field next_id fun(): string
---@field others_are_up fun(server: qhost.rollout.Server): boolean
---@field on_change fun(server: qhost.rollout.Server) it came up, went down, or loaded an adapter

---"partial": a load began, and hasn't been seen to end. "unsure": loaded, but the server has been down since.
---@alias qhost.rollout.Holding "loading"|"partial"|"loaded"|"unsure"

---@class qhost.rollout.Server
---@field url string
---@field api qhost.rollout.Api once it has been up
---@field is_up boolean
---@field is_raw? boolean whether its log-probs ignore temperature and allowed ids
---@field outages integer since it last completed a generation
---@field fault? string the cause of the latest
---@field has_refused? boolean that cause won't pass by itself
---@field package needs_pinning? boolean as SGLang does with data-parallel attention
---@field package link qhost.rollout.Link
---@field package adapters table<string, qhost.rollout.Holding>
---@field package retired table<string, true> to unload once it can be reached
---@field package unloading integer
---@field package calls table<integer, true> that an outage cancels
local Server = {}
Server.__index = Server

---@param url string
---@param link qhost.rollout.Link
---@return qhost.rollout.Server
function server.new(url, link)
  local self = { url = url, link = link, is_up = false, outages = 0, unloading = 0 }
  self.adapters, self.retired, self.calls = {}, {}, {}
  return setmetatable(self, Server)
end

---@package
---@param call qhost.rollout.Call
---@param on_end fun(response: qhost.http.Response)
---@return integer id
function Server:start(call, on_end)
  local link = self.link
  local token = call.is_admin and link.admin_token or link.token
  local sent = tables.merge({ url = self.url .. call.path, token = token }, call)
  sent.path, sent.is_admin, sent.timeout = nil, nil, math.min(call.timeout or math.huge, link.timeout)
  return link.client:start(sent, function(response)
    local message = response.failure and apis.error_message(response.body)
    if message then
      response.failure = response.failure:match "^.-HTTP status %d+" .. ": " .. http.excerpt(message, token)
    end
    if call.is_admin and (response.status == 401 or response.status == 403) then
      response.failure = response.failure .. "; set QHOST_ADMIN_API_KEY to its --admin-api-key"
    elseif response.status == 401 then
      response.failure = response.failure .. "; set QHOST_API_KEY to its key"
    end
    on_end(response)
  end)
end

---Makes a call that an outage cancels.
---@param call qhost.rollout.Call
---@param on_end fun(response: qhost.http.Response)
---@return integer id
function Server:call(call, on_end)
  local id
  id = self:start(call, function(response)
    self.calls[id] = nil
    on_end(response)
  end)
  self.calls[id] = true
  return id
end

---@param id integer
function Server:cancel(id)
  self.calls[id] = nil
  self.link.client:cancel(id)
end

---Stops using the server, and keeps trying it in the background.
---@param fault string
---@param response? qhost.http.Response none for a refusal
function Server:set_aside(fault, response)
  for id in pairs(self.calls) do
    self:cancel(id)
  end
  for name, holding in pairs(self.adapters) do
    self.adapters[name] = holding == "loading" and "partial" or holding == "loaded" and "unsure" or holding
  end
  local was_up = self.is_up
  self.is_up, self.is_raw, self.outages = false, nil, self.outages + 1
  self.fault, self.has_refused = fault, not (response and response.is_transient)
  if self.outages == 1 then progress.sayf("rollout: %s is set aside: %s", self.url, fault) end
  local pause = math.min(http.pause(self.outages, response), LONGEST_PAUSE)
  -- A server that answers probes, but then hangs or refuses, delays a batch each time it returns. So it waits longer.
  if was_up and (self.has_refused or response and response.timed_out) and self.link.others_are_up(self) then
    pause = math.min(self.link.timeout * self.outages, 3600)
  end
  self:probe(pause)
  self.link.on_change(self)
end

---Called when it has completed a generation.
function Server:mark_healthy()
  if self.outages > 0 then progress.sayf("rollout: %s is back", self.url) end
  self.outages = 0
end

---Starts the unloads that are due. Nothing waits for them, since SGLang first finishes the adapter's requests.
---@package
function Server:unload_retired()
  for name in pairs(self.is_up and self.retired or {}) do
    if self.adapters[name] ~= "loading" then
      local call, was_loaded = self.api.unload(name), self.adapters[name] == "loaded"
      self.retired[name], self.adapters[name], self.unloading = nil, nil, self.unloading + 1
      call.timeout, call.queue = CONTROL_TIMEOUT, "unload"
      self:start(call, function(response)
        self.unloading = self.unloading - 1
        if response.is_transient and not response.timed_out then
          self.retired[name] = true -- for the next time
        elseif response.timed_out or (response.failure and was_loaded) then
          progress.sayf("rollout: the adapter %s wasn't unloaded: %s", name, response.failure)
        end
      end)
    end
  end
end

---@param name string
---@param is_foreign boolean it is from an earlier start, so any server may hold it
function Server:retire(name, is_foreign)
  self.retired[name] = (is_foreign or self.adapters[name]) and true or nil
  self:unload_retired()
end

---@return boolean
function Server:is_unloading() return self.unloading > 0 end

---@package
---@param kind string
---@param info table
function Server:come_up(kind, info)
  if type(info.vocab_size) == "number" and info.vocab_size ~= self.link.vocab_size then
    local message = "it serves another model, with %d token ids and not %d"
    return self:set_aside(message:format(info.vocab_size, self.link.vocab_size))
  end
  local refusal = self.link.refusal(apis[kind])
  if refusal then return self:set_aside(refusal) end
  self.api, self.is_up = apis[kind], true
  self:unload_retired()
  self.link.on_change(self)
end

---Asks what kind of server it is. An answer brings it up.
---@param delay number
---@param index? integer of the probe
function Server:probe(delay, index)
  index = index or 1
  local probe, forced = apis.PROBES[index], self.link.kind
  if not probe then
    return self:set_aside "it answers as none of qhost, SGLang and vLLM; rollout_api= says which"
  end
  self:call(
    { path = probe.path, delay = delay, timeout = CONTROL_TIMEOUT, queue = "control" },
    function(response)
      local status, info = response.status, apis.decode(response.body)
      if response.is_transient or status == 0 or status == 401 or status == 403 then
        self:set_aside(response.failure, response)
      elseif forced or not response.failure then
        self:come_up(forced or probe.kind(info), info)
      else
        self:probe(0, index + 1)
      end
    end
  )
end

---Finds whether the server's log-probs are raw, by a request with one allowed id: otherwise its log-prob is 0.
---@package
---@param version qhost.rollout.Version
---@param on_known fun()
function Server:calibrate(version, on_known)
  if not self.api.may_be_raw or self.is_raw ~= nil then return on_known() end
  local only = request.options({ allowed = { 0 } }, self.link.vocab_size)
  local asked = { prompt = { 0 }, max_tokens = 1, seed = 0, options = only, version = version }
  self:call(self.api.generate(asked, self.link.next_id()), function(response)
    if response.is_transient then return self:set_aside(response.failure, response) end
    local logp = self.api.read(apis.decode(response.body)).logp
    self.is_raw = not (type(logp) == "table" and logp[1] == 0)
    on_known()
  end)
end

---@package
---@param version qhost.rollout.Version
---@param calls qhost.rollout.Call[] those that are left
function Server:load(version, calls)
  local call = table.remove(calls, 1)
  if not call then
    return self:calibrate(version, function()
      self.adapters[version.name] = "loaded"
      self:unload_retired()
      self.link.on_change(self)
    end)
  end
  call.queue = "control"
  self:call(call, function(response)
    local is_refused = apis.decode(response.body).success == false
    -- The name is this run's alone, so a server that has it already has these weights.
    if not (response.failure or is_refused) or response.body:find "already" or self.retired[version.name] then
      return self:load(version, calls)
    end
    if not self.needs_pinning and response.body:find "requires pinned" then
      self.needs_pinning = true
      return self:load(version, self.api.load(version, true))
    end
    local token = call.is_admin and self.link.admin_token or self.link.token
    local fault = response.failure or call.path .. ": " .. http.excerpt(response.body, token)
    local hint = response.status > 0 and self.api.load_hint
    self:set_aside(hint and fault .. "; " .. hint or fault, response)
  end)
end

---Whether requests may name this adapter. If not, it starts loading.
---@param version qhost.rollout.Version
---@return boolean
function Server:is_ready(version)
  local holding = self.adapters[version.name]
  if holding == "loading" then return false end
  local is_there = holding == "loaded" or holding == "unsure"
  if is_there and (self.is_raw ~= nil or not self.api.may_be_raw) then return true end
  self.adapters[version.name] = "loading"
  self:load(version, is_there and {} or self.api.load(version, self.needs_pinning))
  return false
end

---Whether a refused generation means that the server lost the adapter, as in a restart. If so, it is forgotten.
---@param version qhost.rollout.Version
---@param response qhost.http.Response
---@return boolean
function Server:has_lost(version, response)
  if response.status ~= 400 and response.status ~= 404 then return false end
  local holding = self.adapters[version.name]
  if holding == "loaded" and not response.body:find(version.name, 1, true) then return false end
  if holding ~= "loading" then self.adapters[version.name] = "partial" end
  return true
end

return server

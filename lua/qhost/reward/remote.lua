-- q.reward.http: a reward term that a server computes, one request for each sample.
local fail = require "qhost.fail"
local http = require "qhost.http"
local json = require "qhost.json"
local matchers = require "qhost.reward.matchers"
local options = require "qhost.options"

---@param sample qhost.Rollout
---@param problem any
---@return table
local function default_request(sample, problem)
  local asked = type(problem) == "table" and problem or {}
  local record = asked.record or asked
  local prompt = record.prompt or asked.prompt or record.question or record.problem
  return { prompt = prompt, answer = record.answer or asked.answer, completion = matchers.text_of(sample) }
end

---@param reply any
---@return any
local function default_read(reply)
  if type(reply) == "table" then return reply.reward end
  return reply
end

local OPTIONS = {
  url = { type = "string", required = true },
  token = { type = "string" },
  concurrency = { type = "integer", min = 1, max = 1024, default = 16 },
  timeout = { type = "number", min = 0.001, max = 1e6, default = 30 },
  retries = { type = "integer", min = 0, default = 3 },
  request = { type = "function", default = default_request },
  read = { type = "function", default = default_read },
}

---@param o table
---@param response qhost.http.Response
---@return (number|boolean)? value, string? failure
local function reward_in(o, response)
  if response.failure then return nil, response.failure end
  local ok, value = pcall(function() return o.read(json.decode(response.body)) end)
  if ok and (type(value) == "number" or type(value) == "boolean") then return value end
  local cause = ok and "" or (" (%s)"):format(http.excerpt(tostring(value), o.token))
  return nil,
    ("%s sent no reward%s: %s"):format(http.display(o.url), cause, http.excerpt(response.body, o.token))
end

---@param o table
---@param client qhost.http.Client
---@param items qhost.RewardItem[]
---@param report fun(index: integer, value: any, failure?: string)
local function ask_all(o, client, items, report)
  for index, item in ipairs(items) do
    local ok, body = pcall(function() return json.encode(o.request(item.sample, item.problem)) end)
    if ok then
      client:start({
        url = o.url,
        body = body,
        content_type = "application/json",
        token = o.token,
        timeout = o.timeout,
        retries = o.retries,
      }, function(response) report(index, reward_in(o, response)) end)
    else
      report(index, nil, tostring(body))
    end
  end
  client:wait()
end

---@class qhost.HttpRewardOptions
---@field url string
---@field token? string a bearer token
---@field concurrency? integer
---@field timeout? number seconds for each attempt
---@field retries? integer
---@field request? fun(sample: any, problem: any): any makes the body
---@field read? fun(reply: any): number|boolean

---Posts each sample to a server, which answers with its reward.
---@param opts qhost.HttpRewardOptions
---@return qhost.BatchScorer
return function(opts)
  local o = options.check("q.reward.http", opts, OPTIONS)
  if not o.url:lower():find "^https?://." then
    fail("q.reward.http: the url %s must start with http:// or https://", http.display(o.url))
  end
  return {
    score_all = function(items, report)
      local client = http.client { max_in_flight = o.concurrency }
      local ok, failure = pcall(ask_all, o, client, items, report)
      client:close() -- a failure drops the requests that are left
      if not ok then error(failure, 0) end
    end,
  }
end

-- q.agent: a policy that calls tools, in its own chat template, until it answers.
local fail = require "qhost.fail"
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local options = require "qhost.options"
local phases = require "qhost.phases"
local reply = require "qhost.reply"
local tables = require "qhost.tables"
local tokenizers = require "qhost.tokenizer"
local tool_calls = require "qhost.data.tool_calls"
local tools = require "qhost.rl.tools"
local transcript = require "qhost.rl.transcript"
local truncate = require("qhost.text").truncate
local turns = require "qhost.rl.turns"

local agent = {}

---@class qhost.AgentOptions
---@field tools (qhost.Tool|qhost.PythonFunction|string)[]
---@field max_turns? integer the assistant's; by default 8
---@field max_tokens? integer of a turn; by default 256
---@field max_length? integer no turn starts after this many tokens; by default the model's positions
---@field max_result_bytes? integer a longer result is cut; by default 16,000
---@field variables? table<string, any> for the template, such as enable_thinking

local OPTIONS = {
  tools = { type = "table", required = true },
  max_turns = { type = "integer", min = 1, default = 8 },
  max_tokens = { type = "integer", min = 1, default = 256 },
  max_length = { type = "integer", min = 1 },
  max_result_bytes = { type = "integer", min = 1, default = 16000 },
  variables = { type = "table" },
}
local MAX_CALLS = 32 -- of a turn

---One sequence, masked to what the model wrote. Its `text` is the last turn (in harmony, its final channel), or "" if
---that was a call.
---@class qhost.AgentEpisode: qhost.Sequence
---@field messages qhost.Message[] those after the prompt
---@field transcript string all that follows the prompt
---@field tool_calls integer
---@field tool_failures integer of those, the malformed and those that raised an error

---@class qhost.Agent
---@field model qhost.Model
---@field package policy table
---@field package toolbox qhost.Toolbox
---@field package transcript qhost.Transcript
---@field package style qhost.CallStyle
---@field package o table
local Agent = {}
Agent.__index = Agent

---An agent that calls these tools until it answers.
---@param policy qhost.Policy|qhost.Model|qhost.Snapshot
---@param opts qhost.AgentOptions
---@return qhost.Agent
function agent.new(policy, opts)
  if type(policy) ~= "table" or not policy.sample then fail "q.agent: expected a policy, then options" end
  local o, model = options.check("q.agent", opts, OPTIONS), policy.model or policy ---@cast model qhost.Model
  local tokenizer = model.tokenizer or fail "q.agent: the model has no tokenizer"
  local toolbox = tools.new(o.tools)
  o.max_length = math.min(o.max_length or math.huge, internals.facts(model).max_positions)
  local self =
    { model = model, policy = policy, toolbox = toolbox, style = tool_calls.style(tokenizer), o = o }
  self.transcript = transcript.new(tokenizer, toolbox.list, o.variables)
  return setmetatable(self, Agent)
end

---@param self qhost.Agent
---@param problem any
---@param index integer
---@return integer[]
local function opening(self, problem, index)
  local prompt = type(problem) == "table" and problem.prompt or problem
  if type(prompt) == "string" then prompt = { { role = "user", content = prompt } } end
  if type(prompt) ~= "table" or type(prompt[1]) ~= "table" then
    fail("agent: problem %d must be a text, a list of messages, or have one as its 'prompt'", index)
  end
  return self.transcript:opening(prompt)
end

---@param parsed qhost.Reply
---@return qhost.Message
local function message_of(parsed)
  local calls = {}
  for i, call in ipairs(parsed.is_malformed and {} or parsed.calls) do
    calls[i] = { type = "function", ["function"] = call }
  end
  return {
    role = "assistant",
    content = parsed.content,
    reasoning_content = parsed.reasoning,
    tool_calls = calls[1] and calls,
  }
end

---Carries out a turn's calls in order.
---@param self qhost.Agent
---@param calls qhost.ToolCall[]
---@param problem any
---@param episode qhost.AgentEpisode
---@return qhost.Message[]
local function observe(self, calls, problem, episode)
  local most = self.style.is_parallel and MAX_CALLS or 1
  if #calls > most then
    calls = { { fault = ("a turn may make %d call%s at most"):format(most, most > 1 and "s" or "") } }
  end
  local results, limit = {}, self.o.max_result_bytes
  for i, call in ipairs(calls) do
    local content, has_failed = self.toolbox:call(call, problem, episode)
    if #content > limit then
      local kept = truncate(content, limit)
      content = ("%s\n[%d bytes left out]"):format(kept, #content - #kept)
    end
    results[i] =
      { role = "tool", name = self.toolbox.schemas[call.name] and call.name or "unknown", content = content }
    episode.tool_calls, episode.tool_failures =
      episode.tool_calls + 1, episode.tool_failures + (has_failed and 1 or 0)
  end
  return results
end

---@param self qhost.Agent
---@param prompt integer[]
---@param problem any
---@param generate qhost.Generate
---@return qhost.AgentEpisode
local function play(self, prompt, problem, generate)
  local tokenizer, tokens = assert(self.model.tokenizer), tables.slice(prompt)
  local episode = { tokens = tokens, messages = {}, tool_calls = 0, tool_failures = 0 }
  for turn = 1, self.o.max_turns do
    local form, first = reply.form(tokenizer, tokens, self.toolbox.schemas, self.style.form), #tokens + 1
    generate(episode)
    local text = reply.decode_turn(tokenizer, tables.slice(tokens, first))
    local parsed = reply.read(text, form, true)
    table.insert(episode.messages, message_of(parsed))
    episode.text = parsed.answer or episode.text
    if #parsed.calls == 0 then break end
    local was_cut = episode.finish == "length"
    episode.text, episode.finish = "", "length" -- unless an answer follows
    if was_cut or turn == self.o.max_turns then break end
    local results = observe(self, parsed.calls, problem, episode)
    tables.extend(episode.messages, results)
    local added = self.transcript:continuation(tokens[#tokens], results)
    if #tokens + #added >= self.o.max_length then break end
    tables.extend(tokens, added)
  end
  episode.transcript = tokenizer:decode(tables.slice(tokens, #prompt + 1))
  return episode
end

local PLAY_OPTIONS = {
  n = { type = "integer", min = 1, default = 1 },
  max_tokens = { type = "integer", min = 1 },
  temperature = { type = "number", min = 0 },
  top_p = { type = "number", min = 0, max = 1 },
  top_k = { type = "integer", min = 0 },
  seed = { type = "integer" },
}

---Plays each problem `n` times. An episode never waits for another's tools.
---@param problems any[] texts, lists of messages, or questions from q.data, which have a `prompt`
---@param opts? { n?: integer, max_tokens?: integer, temperature?: number, top_p?: number, top_k?: integer, seed?: integer }
---@return qhost.AgentEpisode[][] groups
function Agent:play(problems, opts)
  options.check_self(self, Agent, "agent", "play")
  if not json.is_list(problems) then fail "play: expected a list of problems" end
  local sampling, prompts, groups = options.check("play", opts, PLAY_OPTIONS), {}, {}
  local n = sampling.n
  sampling.n, sampling.max_tokens = 1, sampling.max_tokens or self.o.max_tokens
  for index, problem in ipairs(problems) do
    prompts[index], groups[index] = opening(self, problem, index), {}
  end
  local stop_timing = phases.start "tools" -- less the sampling inside it
  turns.play(self.policy, sampling, #problems * n, function(number, generate)
    local index = math.ceil(number / n)
    groups[index][number - (index - 1) * n] = play(self, prompts[index], problems[index], generate)
  end)
  return stop_timing(groups)
end

---The episode in which the model writes these turns, and the tools really answer. It is for a warm start.
---@param problem any
---@param texts string[] such as a call, and then the answer
---@return qhost.AgentEpisode
function Agent:replay(problem, texts)
  options.check_self(self, Agent, "agent", "replay")
  local tokenizer, written = assert(self.model.tokenizer), 0
  local function generate(sequence)
    written = written + 1
    local text = texts[written] or fail "replay: the last turn calls a tool, so an answer must follow"
    if tokenizers.harmony(tokenizer) and not text:find("<|message|>", 1, true) then
      fail "replay: this model's turns need their headers, as in <|channel|>final<|message|>5"
    end
    local tokens = tokenizer:encode(text)
    tokens[#tokens + 1] = self.transcript:stop(written < #texts)
    turns.append(sequence, tokens)
    sequence.text, sequence.finish = text, "stop"
  end
  local episode = play(self, opening(self, problem, 1), problem, generate)
  if written < #texts then fail("replay: the episode ended after turn %d of %d", written, #texts) end
  return episode
end

return agent

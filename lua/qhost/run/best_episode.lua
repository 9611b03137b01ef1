-- A callback that saves the best episode among the groups whose statistics a run logs.
--
-- Each one that set a record stays in best_episodes/, named by its step. So a resumed run can forget those that
-- came after its checkpoint, and the checkpoint needn't hold an animation.
local files = require "qhost.files"
local json = require "qhost.json"

local KINDS = { "gif", "json" } -- in the order of writing: a record counts once its JSON is there

---The environment's own reward, whatever the recipe has made of `episode.reward` since.
---@param episode qhost.Episode
---@return number
local function earned(episode)
  local sum = 0
  for _, frame in ipairs(episode.frames) do
    sum = sum + frame.reward
  end
  return sum
end

---Removes the records of later steps.
---@param folder string
---@param last_step integer
---@return integer? step of the latest that is left
local function rewind(folder, last_step)
  local latest
  for _, name in ipairs(files.list(folder)) do
    local digits, kind = name:match "^step%-(%d+)%.(%a+)$"
    local step = tonumber(digits)
    if step and step > last_step then
      files.remove(folder .. "/" .. name)
    elseif step and kind == "json" then
      latest = math.max(latest or 0, step)
    end
  end
  return latest
end

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local records = context.folder .. "/best_episodes"
  local best_reward, new_best = -math.huge, nil

  ---@param step integer
  ---@param kind string
  ---@return string
  local function record_path(step, kind) return ("%s/step-%d.%s"):format(records, step, kind) end

  ---@param step integer? nil if there is no record
  local function publish(step)
    for _, kind in ipairs(KINDS) do
      local source, target = step and record_path(step, kind), context.folder .. "/best_episode." .. kind
      if source and files.exists(source) then
        files.write(target, files.read(source))
      else
        files.remove(target)
      end
    end
  end

  if files.is_folder(records) then
    local step = rewind(records, context.resumed_after)
    local readable, record = pcall(json.read, step and record_path(step, "json"))
    best_reward = readable and type(record) == "table" and tonumber(record.reward) or best_reward
    publish(step)
  end

  return {
    sampled = function(groups)
      for _, group in ipairs(groups) do
        for _, member in ipairs(group) do
          local reward = member.environment and member.frames and earned(member)
          if reward and reward > best_reward then
            best_reward, new_best = reward, member
          end
        end
      end
    end,
    step_recorded = function(metrics)
      if not new_best then return end
      local environment, frames, step = new_best.environment, new_best.frames, metrics.step
      new_best = nil
      files.make_folder(records)
      if environment.gif then files.write(record_path(step, "gif"), environment:gif()) end
      json.write(record_path(step, "json"), { step = step, reward = best_reward, frames = frames })
      publish(step)
    end,
  }
end

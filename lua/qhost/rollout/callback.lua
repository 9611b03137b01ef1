-- Ties remote rollouts to a run: where adapters are published, when to draw ahead, and the step's metrics.
local common_settings = require "qhost.common_settings"
local internals = require "qhost.model.internals"
local interrupt = require "qhost.native.interrupt"
local progress = require "qhost.progress"

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local rollouts = internals.rollouts(context.policy)
  if not rollouts then return {} end
  rollouts.versions:use_run_folder(context.folder)
  local failures, expects_prefetch = 0, common_settings.get "rollout_async"
  return {
    -- A checkpoint can't hold a batch that is half drawn, so none is begun before one. A resume is then exact.
    between_steps = function(done, last)
      local function is_due(name)
        local every = tonumber(rawget(context.config, name)) or 0
        return every > 0 and (done + 1) % every == 0
      end
      rollouts.is_pausing = done + 1 >= last or is_due "save_every" or is_due "eval_every"
    end,
    step_ending = function(metrics)
      if expects_prefetch and not rollouts.staleness then
        progress.say "rollout_async: this recipe doesn't draw its batch through q.rl.prefetch, so each step waits"
      end
      metrics.staleness, metrics.rollout_gap = rollouts.staleness or 0, rollouts.audit:take_gap()
      metrics.rollout_servers, metrics.rollout_failures =
        #rollouts.fleet:servers_up(), rollouts.fleet.failures - failures
      failures, expects_prefetch, rollouts.staleness = rollouts.fleet.failures, false, nil
    end,
    finished = function()
      rollouts:cancel_jobs()
      if interrupt.pending_stop() then rollouts:close() end -- the signal ends the process next
    end,
  }
end

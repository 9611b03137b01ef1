-- A callback that keeps report.html fresh.
local clock = require("qhost.native.system").clock
local dispensable = require "qhost.run.dispensable"
local interrupt = require "qhost.native.interrupt"
local record = require "qhost.report.record"
local report = require "qhost.report"

local MIN_INTERVAL = 10 -- seconds
local INTERVAL_FACTOR = 200 -- times what the last page took, so that pages take 0.5% of a run at most

return dispensable("its report", function(context)
  local run, due, shown_step = record.new(context.folder), 0, 0

  ---@param status qhost.report.Status
  local function write(status)
    due = clock() + MIN_INTERVAL -- in case it fails
    run:refresh(status)
    local began = clock()
    report.refresh(run)
    due = clock() + math.max(MIN_INTERVAL, INTERVAL_FACTOR * (clock() - began))
  end

  ---@param status qhost.report.Status
  local function write_at_end(status)
    write(status)
    due = 0 -- for a loop that follows
  end

  return {
    between_steps = function(done, last)
      if done == shown_step or done >= last or clock() < due then return end
      shown_step = done
      write "running"
    end,
    finished = function() write_at_end(interrupt.pending_stop() and "stopped" or "trained") end,
    failed = function() write_at_end "failed" end,
  }
end)

"""A run's progress, in a terminal and in a log."""

import re

import pytest
from scripted_run import write_recipe
from terminal import COLUMNS

# The clock is wound by hand, as a run's library sees it: each step takes a minute, of which 45 s are sampling.
CLOCK = """
local now = 0
require("qhost.native.system").clock = function() return now end
for name in pairs(package.loaded) do
  if name:find "^qhost%.run" or name == "qhost.phases" then package.loaded[name] = nil end
end
function spend(phase, seconds)
  local stop = require("qhost.phases").start(phase)
  now = now + seconds
  stop()
end
require("qhost").run = require("qhost.run").open
"""
STEP = """
spend("sampling", 45)
spend("backward", 15)
run:log { reward_mean = step < 8 and step or 1, entropy = 0.5, loss = 2 }
if step == cfg.slow_step then os.execute("sleep " .. cfg.sleep) end
"""


@pytest.fixture(autouse=True)
def recipe(tmp_path):
    write_recipe(tmp_path, STEP, "slow_step = 8, sleep = 0.4")


@pytest.mark.parametrize("locale, trend", [("C.UTF-8", "▁▂▃▅▆▇█▁"), ("C", "_.-==*#_")])
def test_a_resumed_run_in_a_narrow_terminal(terminal, run_qhost, locale, trend):
    assert run_qhost("-e", CLOCK, "r.lua", "steps=7").returncode == 0
    shown = terminal("-e", CLOCK, "r.lua", "steps=10", LANG=locale, PATH="/usr/bin:/bin").expect("held-out")
    frames = re.findall(r"\r([^\r\x1b]+)\x1b\[K", shown)
    assert f"training  80% 2:00 left  reward 1 {trend}  sampling 75%" in frames
    assert max(map(len, frames)) < COLUMNS


def test_a_log_has_plain_lines(run_qhost):
    done = run_qhost("-e", CLOCK, "r.lua", "steps=10", "sleep=5")
    line = "training  80% 2:00 left  reward 1  sampling 75%  backward 25%  entropy 0.5  loss 2  step 8"
    assert line in done.stderr.splitlines() and done.stderr.replace("\n", "").isprintable()

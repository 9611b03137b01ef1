"""A recipe that needs no model, and whose steps the test writes."""

import json

RECIPE = """
local q = require "qhost"
local files = require "qhost.files"
local cfg = q.config { out = "run", steps = 6, save_every = 2, %s }
local policy = { save_state = function() end, load_state = function() end }
function policy:save(folder) files.make_folder(folder) end
local run = q.run(policy, cfg)
for step in run:steps(cfg.steps) do
  %s
end
%s
"""
FINISH = "run:finish { before = { reward_mean = 1 }, after = { reward_mean = 2.5 } }"


def write_recipe(folder, step, settings="", ending=FINISH):
    (folder / "r.lua").write_text(RECIPE % (settings, step, ending))


def lua(text):
    """A Lua literal of any text or bytes."""
    return '"' + "".join(f"\\{byte:03d}" for byte in (text.encode() if isinstance(text, str) else text)) + '"'


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]

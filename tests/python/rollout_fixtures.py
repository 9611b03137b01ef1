"""What the tests of remote rollouts share."""

import json
import os
from types import SimpleNamespace

import pytest
from conftest import ROOT
from mock_rollout import Scorer

MODEL = ROOT / "tests/replay_case/model"

# Three turns an episode, each with the history so far. It declares none of the rollout settings.
RECIPE = f"""
local q = require "qhost"
local cfg = q.config {{ out = "run", steps = 3, save_every = 0, roll_back_at = 0, crash_at = 0 }}
local policy = q.load("{MODEL}"):lora {{ rank = 2 }}
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(1))
local next_batch = q.rl.prefetch(policy, function()
  local batch, prompts = {{}}, {{}}
  for i = 1, 4 do prompts[i] = {{ rng:integer(2, 60) }} end
  for _ = 1, 3 do
    for i, group in ipairs(policy:sample(prompts, {{ max_tokens = 2, ignore_eos = true }})) do
      batch[#batch + 1], prompts[i] = group[1], {{ unpack(group[1].tokens) }}
      table.insert(prompts[i], rng:integer(2, 60))
    end
  end
  return batch
end)
for step in run:steps(cfg.steps) do
  local batch = next_batch()
  if step == cfg.crash_at then os.exit(3) end
  run:log(policy:backward(batch, function(t) return -t.logp:mean() end, {{ micro_batch_tokens = 16 }}))
  io.open("updating" .. step, "w"):close()
  run:log(policy:step {{ lr = 0.4 }})
  io.open("updated" .. step, "w"):close()
  if step == cfg.roll_back_at then assert(run:roll_back()) end
end
"""

PRELUDE = """
local q, json = require "qhost", require "qhost.json"
q.config {}
local model = q.load(MODEL)
local policy = model:lora { rank = 2 }
local function gap(s)
  local largest, logp = 0, policy:score({ s })[1].logp
  for i, masked in ipairs(s.mask) do largest = math.max(largest, masked * math.abs(logp[i] - s.sample_logp[i])) end
  return largest
end
local function train()
  policy:backward({ { tokens = { 5, 9, 30, 2 } } }, function(t) return -t.logp:mean() end)
  policy:step { lr = 0.2 }
end
local function show(value) print(json.encode(value)) end
"""


@pytest.fixture(scope="module")
def scorers(qhost):
    opened = {}
    yield lambda model: opened.get(model) or opened.setdefault(model, Scorer(qhost, model))
    for scorer in opened.values():
        scorer.close()


@pytest.fixture
def start(scorers):
    """Starts a mock server of a kind."""
    started = []

    def start_one(kind, model=MODEL, **options):
        started.append(kind(scorers(model), **options))
        return started[-1]

    yield start_one
    for mock in started:
        mock.stopping.set()
        mock.kill()


@pytest.fixture
def client(run_qhost, tmp_path):
    """Runs Lua after PRELUDE, or else RECIPE, against servers."""

    def run(servers, *settings, lua=None, model=MODEL, status=0, key="", flags=()):
        (tmp_path / "r.lua").write_text(f'local MODEL = "{model}"' + PRELUDE + lua if lua else RECIPE)
        urls = [f"rollout={','.join(server.url for server in servers)}"] if servers else []
        env = os.environ | {"QHOST_API_KEY": key, "TMPDIR": str(tmp_path)}
        result = run_qhost("--device", "cpu", *flags, "r.lua", *urls, *settings, env=env)
        assert result.returncode == status, result.stderr
        out = next((item[4:] for item in settings if item.startswith("out=")), "run")
        log = tmp_path / out / "metrics.jsonl"
        metrics = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        return SimpleNamespace(
            stderr=result.stderr,
            shown=[json.loads(line) for line in result.stdout.splitlines()],
            column=lambda name: [line[name] for line in metrics],
        )

    return run

"""The traffic that `qhost plan` computes, against what CPU ranks really send."""

import json
import shutil

import pytest
from conftest import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")

# One decoding step or one backward pass for each trip, with that many rows on every replica.
MEASURE = """
local engine = require "qhost.model.engine"
local inference = require "qhost.model.inference"
local json = require "qhost.json"
local q = require "qhost"
local cfg = q.config { model = "", replicas = 1 }
local model, trips = q.load(cfg.model), {}

local function texts(count, length)
  local all = {}
  for i = 1, count do
    all[i] = { i }
    for at = 2, length do all[i][at] = 2 + at * 7 % 50 end
  end
  return all
end

local function measure(trip, work)
  local before = model._handle:describe()
  work()
  local after = model._handle:describe()
  for _, key in ipairs { "collectives", "replica_bytes", "expert_bytes" } do trip[key] = after[key] - before[key] end
  trips[#trips + 1] = trip
end

for _, length in ipairs { 12, 36 } do
  for _, rows in ipairs { 8, 40 } do
    local sampler = engine.new(model._handle)
    local o = { n = rows / 4, max_tokens = 12, ignore_eos = true, speculate = false, seed = 1 }
    sampler:submit(nil, texts(4 * cfg.replicas, length), inference.engine_options(model, o))
    for _ = 1, 8 do sampler:advance(0) end -- past the prefill
    local has_homes = sampler.handle:counts().homes > 1
    measure({ rows = rows, keys = length + 8, has_homes = has_homes }, function() sampler:advance(0) end)
    sampler:close()
  end
  local policy, batch = model:lora { rank = 2, targets = "all" }, {}
  for i, tokens in ipairs(texts(cfg.replicas * 36 / length, length + 1)) do batch[i] = { tokens = tokens } end
  measure({ rows = 36, keys = length, training = true }, function()
    policy:backward(batch, function(t) return -t.logp:mean() end, { recompute = true })
  end)
end
json.write("trips.json", trips)
"""

# The CPU sends fp32 alone, so its bytes are halved, and with them what a GPU sends in fp32. Logits are padded.
COMPUTE = """
local Costs = require "qhost.plan.costs"
local json = require "qhost.json"
local q = require "qhost"
local traffic = require "qhost.plan.traffic"
local cfg = q.config { model = "", ranks = 1, tp = 1, ep = 1 }
local handle, declared = require "qhost.model.declare"(cfg.model)
local placement = require("qhost.model").placement({ tp = cfg.tp, ep = cfg.ep }, "dry-run")
placement.stand_in_ranks = cfg.ranks
handle:load(1, {}, placement)
local shape, results = Costs.new(handle, declared.description, {}, cfg.ranks, { targets = "all", rank = 2 }), {}
shape.vocabulary = math.ceil(shape.vocabulary / cfg.tp / 8) * 8 * cfg.tp
traffic.F32 = 2
for i, trip in ipairs(json.read "trips.json") do
  trip.is_sparse = trip.keys > shape.most_keys
  results[i] = traffic.of(shape, trip)
end
print(json.encode(results))
"""


@pytest.mark.parametrize(
    ("case", "ranks", "tp", "ep", "kv"),
    [
        ("glm_sharded", 2, 2, 2, 2),
        ("glm_sharded", 4, 2, 4, 1),
        ("qwen3_moe", 2, 1, 2, 1),
        ("qwen3_5_moe", 4, 4, 2, 1),
    ],
)
def test_the_ranks_send_what_the_plan_computes(run_qhost, tmp_path, case, ranks, tp, ep, kv):
    (tmp_path / "measure.lua").write_text(MEASURE)
    (tmp_path / "compute.lua").write_text(COMPUTE)
    model = f"model={ROOT}/tests/cases/{case}/model"
    flags = ["--device", "cpu", "--ranks", str(ranks), "--parallel", f"tp={tp},ep={ep},kv={kv}"]
    measured = run_qhost(*flags, "measure.lua", model, f"replicas={ranks // tp}")
    assert measured.returncode == 0, measured.stderr
    computed = run_qhost("compute.lua", model, f"ranks={ranks}", f"tp={tp}", f"ep={ep}")
    assert computed.returncode == 0, computed.stderr
    trips = json.loads((tmp_path / "trips.json").read_text())
    for trip, plan in zip(trips, json.loads(computed.stdout), strict=True):
        sent = (trip["replica_bytes"] + trip["expert_bytes"]) / 2 / trip["rows"]
        assert (trip["collectives"], sent) == (plan["collectives"], plan["bytes"] + plan["far_bytes"]), trip

"""The numbers under each parallel layout, on CPU ranks and on ranks that share a GPU, and the planner."""

import json
import shutil
import subprocess
import sys
import zlib

import pytest
from conftest import ROOT

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")
CASE = ROOT / "tests/cases/glm_sharded"
LAYOUTS = [(2, "tp=2"), (4, "ep=4"), (4, "ep=2,etp=2"), (3, "tp=1"), (8, "tp=4,ep=4,etp=2"), (8, "tp=4,ep=2")]
NODE_LAYOUTS = ["tp=8,ep=8", "tp=8,ep=8,kv=8", "tp=8,ep=2,etp=4"]
# The first three replicate their key heads, and the rest cut FP8's blocks, an NVFP4 head and renamed tensors.
OTHER_CASES = [
    ("granitemoe", 4, "tp=4,ep=2,etp=2"),
    ("glm4_moe", 4, "tp=4,etp=4"),
    ("qwen2", 4, "tp=2"),
    ("glm4_moe_lite", 2, "tp=2,ep=2"),
    ("deepseek_v32", 2, "tp=2,etp=2"),
    ("glm_mixed", 2, "tp=2,ep=2"),
    ("llava", 2, "tp=1"),
    ("qwen3_5", 4, "tp=2"),
    ("qwen3_5_moe", 4, "tp=4,ep=2,etp=2"),
    ("gpt_oss", 4, "tp=4,ep=2,etp=2"),
    ("gpt_oss", 4, "tp=2,ep=4"),
    ("gpt_oss_bf16", 2, "tp=1,etp=2"),
]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_mpi), "cuda"])
@pytest.mark.parametrize(
    ("case", "ranks", "layout"),
    [(case, *layout) for case in ("glm_sharded", "qwen3_moe") for layout in LAYOUTS]
    + [("glm_node", 8, layout) for layout in NODE_LAYOUTS]
    + OTHER_CASES,
)
def test_agrees_with_transformers(qhost, request, device, case, ranks, layout):
    if device == "cuda":
        request.getfixturevalue("gpu")
    check = [sys.executable, ROOT / "tools/reference/check_case.py", ROOT / "tests/cases" / case]
    flags = ["--qhost", qhost, "--device", device, "--ranks", str(ranks), "--parallel", layout]
    flags += ["--split"] if case in ("glm_sharded", "glm_node") else []
    result = subprocess.run([*check, *flags], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_mpi
def test_rows_are_relayed_to_the_experts_of_another_node(qhost):
    check = [sys.executable, ROOT / "tools/reference/check_case.py", CASE, "--qhost", qhost, "--split"]
    flags = ["--ranks", "16", "--parallel", "tp=4,ep=4,etp=4,kv=4"]
    result = subprocess.run([*check, *flags], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


# One long sequence and two tokens leave replicas with nothing, and experts too.
TRAIN = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", from = false, to = "", shared_outer = false }
local model = q.load(cfg.model)
local policy = model:lora { rank = 3, targets = "all", shared_outer = cfg.shared_outer }
if cfg.from then policy:load_state(cfg.from) end
local long, norms = {}, {}
for i = 1, 70 do long[i] = i * i % 101 end
for i, batch in ipairs { { { tokens = long }, { tokens = { 5, 6 } } }, { { tokens = { 7, 8 } } } } do
  policy:backward(batch, function(t) return -t.logp:mean() end)
  norms[i] = policy:step({ lr = 1e-2, eps = 1e-3 }).grad_norm
end
policy:save_state(cfg.to)
local samples = {}
for _, group in ipairs(policy:sample({ { 3 }, long, { 4, 5 } }, { n = 2, max_tokens = 20, seed = 1 })) do
  samples[#samples + 1] = { group[2].tokens, group[2].finish }
end
print(json.encode { norms = norms, logp = policy:score({ { tokens = long } })[1].logp, samples = samples })
"""


@needs_mpi
@pytest.mark.parametrize("shared_outer", ["false", "true"])
def test_training_goes_on_under_another_layout(run_qhost, tmp_path, shared_outer):
    (tmp_path / "train.lua").write_text(TRAIN)

    def train(ranks, layout, *settings):
        flags = ["--device", "cpu", "--ranks", str(ranks), "--parallel", layout]
        result = run_qhost(
            *flags, "train.lua", f"model={CASE}/model", f"shared_outer={shared_outer}", *settings
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    alone = [train(1, "tp=1", "to=a"), train(1, "tp=1", "from=a", "to=b")]
    sharded = [train(8, "tp=2,ep=2,etp=2", "to=c"), train(4, "ep=4", "from=c", "to=d")]
    for got, wanted in zip(sharded, alone, strict=True):
        assert got["norms"] == pytest.approx(wanted["norms"], rel=1e-3)
        assert got["logp"] == pytest.approx(
            wanted["logp"], abs=2e-3
        )  # a master may round the other way to bf16
        assert got["samples"] == wanted["samples"]
    assert alone[0]["logp"] != pytest.approx(alone[1]["logp"], abs=0.05)
    for folder in "cd":
        lines = (tmp_path / folder / "tensors.sfv").read_text().splitlines()
        assert len(lines) == 3
        for name, checksum in map(str.split, lines):
            assert zlib.crc32((tmp_path / folder / name).read_bytes()) == int(checksum, 16)


# More rows than the CPU takes at once, so recomputed MLPs run in chunks. Every third token has forced routes.
LONG = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", recompute = false }
local policy = q.load(cfg.model):lora { from = cfg.model .. "/../adapter" }
local long = { tokens = {}, routes = {} }
for i = 1, 1603 do
  long.tokens[i] = i * i % 101
  long.routes[i] = i % 3 == 0 and string.char(0, 0, 1, 0, i % 4, 0, (i + 1) % 4, 0)
end
local function loss(t) return -t.logp:mean() end
policy:backward({ long }, loss, { recompute = cfg.recompute })
local norm = policy:step({ optimizer = "sgd", lr = 0.1 }).grad_norm
print(json.encode { norm = norm, logp = policy:score({ long })[1].logp })
"""


@needs_mpi
def test_a_long_sequence_is_divided_and_runs_in_chunks(run_qhost, tmp_path):
    (tmp_path / "long.lua").write_text(LONG)

    def train(ranks, layout, recompute):
        flags = ["--device", "cpu", "--ranks", str(ranks), "--parallel", layout]
        result = run_qhost(*flags, "long.lua", f"model={CASE}/model", f"recompute={recompute}")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    whole = train(1, "tp=1", "false")
    for got in train(1, "tp=1", "true"), train(4, "tp=2,ep=4", "true"):
        assert got["norm"] == pytest.approx(whole["norm"], rel=1e-3)
        errors = sorted(abs(a - b) for a, b in zip(got["logp"], whole["logp"], strict=True))
        assert errors[len(errors) * 9 // 10] < 2e-3  # rounding flips a few choices of keys


# Four ranks divide 1, 5 and 7 targets, which leaves some with fewer, or none.
FEW_TARGETS = """
local q, json = require "qhost", require "qhost.json"
local policy, results = q.load(q.config({ model = "" }).model):lora { rank = 4 }, {}
local function loss(t) return { policy = -(t.logp * t.logp):mean(), entropy = t.entropy:mean() } end
for _, tokens in ipairs { { 3, 9 }, { 5, 60, 2, 33, 8, 1 }, { 4, 7, 50, 21, 6, 6, 40, 12 } } do
  local batch = { { tokens = tokens, temperature = 0.7 } }
  batch[1].sample_logp = policy:score(batch)[1].logp
  local stats = policy:backward(batch, loss)
  for _, value in ipairs { stats.gradient_shares.entropy, policy:step({ lr = 0 }).grad_norm } do
    results[#results + 1] = value
  end
  for _, logp in ipairs(batch[1].sample_logp) do results[#results + 1] = logp end
end
print(json.encode(results))
"""


@needs_mpi
def test_ranks_that_divide_few_targets_give_what_one_does(run_qhost, tmp_path):
    (tmp_path / "few.lua").write_text(FEW_TARGETS)

    def train(ranks):
        flags = ["--device", "cpu", "--ranks", str(ranks), "--parallel", f"tp={ranks}"]
        result = run_qhost(*flags, "few.lua", f"model={CASE}/model")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert train(4) == pytest.approx(train(1), rel=1e-3)


# Equal prefixes with other routes, tokens without any, and a last micro-batch that leaves a replica no rows.
ROUTED = """
local q, json = require "qhost", require "qhost.json"
local policy = q.load("builtin:glm-mini", { exact = true }):lora { rank = 4 }
local batch = {}
for s = 1, 5 do
  batch[s] = { tokens = {}, routes = {}, temperature = 1 + s / 8 }
  for i = 1, 9 * s + 2 do
    local first = (i + (i > 4 and s or 0)) % 7
    batch[s].tokens[i] = i < 8 and i or i * s % 101
    batch[s].routes[i] = i % 5 > 0 and string.char(first, 0, first + 1, 0):rep(5)
  end
end
policy:backward(batch, function(t) return -t.logp:mean() end, { micro_batch_tokens = 40 })
local result = { norm = policy:step({ lr = 0 }).grad_norm, routed = policy:score(batch) }
for _, sequence in ipairs(batch) do
  sequence.routes = nil
end
result.free = policy:score(batch)
print(json.encode(result))
"""


@needs_mpi
def test_each_rank_gets_the_routes_of_its_rows(run_qhost, tmp_path):
    (tmp_path / "routed.lua").write_text(ROUTED)

    def run(*flags):
        result = run_qhost("--device", "cpu", *flags, "routed.lua")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def logp(result, kind):
        return [value for score in result[kind] for value in score["logp"]]

    whole = run()
    assert logp(whole, "free") != pytest.approx(logp(whole, "routed"), abs=1e-2)
    for ranks, layout in (3, "tp=1,ep=1"), (4, "tp=2,ep=2"), (4, "tp=2,ep=4"):
        got = run("--ranks", str(ranks), "--parallel", layout)
        assert logp(got, "routed") == pytest.approx(logp(whole, "routed"), abs=1e-4)
        assert got["norm"] == pytest.approx(whole["norm"], rel=1e-4)


# Every pick goes to one rank's two experts, which is more than it keeps room for.
CROWDED = """
local q, json = require "qhost", require "qhost.json"
local policy = q.load("builtin:glm-mini"):lora { rank = 4 }
local crowded, result = { tokens = {}, routes = {} }, {}
for i = 1, 301 do
  crowded.tokens[i], crowded.routes[i] = i * i % 101, string.char(i % 2, 0, 1 - i % 2, 0):rep(5)
end
for step, recompute in ipairs { false, true } do
  policy:backward({ crowded }, function(t) return -t.logp:mean() end, { recompute = recompute })
  result[step] = policy:step({ optimizer = "sgd", lr = 0.5 }).grad_norm
end
result[3] = policy:score({ crowded })[1].logp[40]
policy:backward({ { tokens = crowded.tokens } }, function(t) return -t.logp:mean() end) -- and these picks fit
result[4] = policy:step({ lr = 0 }).grad_norm
print(json.encode(result))
"""


@needs_mpi
def test_a_rank_that_gets_every_pick_takes_its_tokens_in_pieces(run_qhost, tmp_path):
    (tmp_path / "crowded.lua").write_text(CROWDED)
    results = [
        run_qhost("--device", "cpu", *flags, "crowded.lua")
        for flags in ([], ["--ranks", "4", "--parallel", "tp=2,ep=4"])
    ]
    assert [result.returncode for result in results] == [0, 0], results[1].stderr
    assert json.loads(results[1].stdout) == pytest.approx(json.loads(results[0].stdout), rel=1e-3)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("tp=3", "must each divide the number of ranks, 8"),
        ("tp=8", "tp=8 doesn't divide num_attention_heads, 4"),
        ("ep=8", "ep=8 doesn't divide the number of experts, 4"),
        ("tp=4,kv=2", "kv=2 must be 1 or tp, 4"),
        ("etp=8", "down_proj, 64, into multiples of 16"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(run_qhost, layout, message):
    result = run_qhost("plan", CASE / "model", "--ranks", "8", "--parallel", layout)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.fixture
def plan_glm(run_qhost, tmp_path):
    """Plans GLM-5.2, whose config is the five-layer model's with all its layers."""
    folder = run_qhost("-e", 'print((require("qhost.model.builtin").make "glm-5.2-5layer"))').stdout.strip()
    config = json.loads((tmp_path / folder / "config.json").read_text())
    del config["indexer_types"]
    ignore = [
        "model.layers.0*",
        "model.layers.1.*",
        "model.layers.2.*",
        "*.self_attn*",
        "re:.*shared_experts.*",
    ]
    config |= dict(num_hidden_layers=78, index_topk_freq=4, index_skip_topk_offset=3)
    config["quantization_config"] = dict(quant_method="modelopt", quant_algo="NVFP4", ignore=ignore)
    (tmp_path / "config.json").write_text(json.dumps(config))
    return lambda *flags: json.loads(run_qhost("plan", ".", "--json", *flags).stdout)


def test_the_plan_counts_every_byte(plan_glm):
    published_bytes, draft_layer_bytes = 464_795_267_072, 19.9e9
    assert plan_glm()["base_gib_per_rank"] * 2**30 == pytest.approx(
        published_bytes - draft_layer_bytes, rel=1e-3
    )


def test_the_plan_finds_a_layout_that_fits(plan_glm):
    plan = plan_glm("--ranks", "8", "--parallel", "tp=4,ep=4,etp=2", "--gpu-memory", "139")
    assert plan["base_gib_per_rank"] <= 59
    assert not plan["fits"] and plan["fitting_parallel"] == dict(tp=8, ep=8, etp=1)
    plan = plan_glm("--ranks", "8", "--gpu-memory", "78", "shared_outer=true", "moments=bf16", "tokens=2048")
    assert plan["base_gib_per_rank"] <= 55 and plan["fits"]


def test_long_sequences_fit_and_each_token_is_cached_once(plan_glm):
    node = "--ranks", "8", "--gpu-memory", "139"
    plan = plan_glm(*node, "tokens=32768")
    assert plan["fits"] and plan["nccl_gib_per_rank"] > 0
    whole = plan_glm(*node, "tokens=32768", "--parallel", "tp=8,ep=8,kv=1")
    assert plan["cached_tokens"] > 7 * whole["cached_tokens"] > 0
    assert plan_glm(*node, "tokens=131072", "shared_outer=true")["fits"]


HOMES = """
local q, json = require "qhost", require "qhost.json"
local model = q.load(q.config({ model = "" }).model, { max_memory_gib = 4e-3 })
local result = { homes = {}, gap = 0 }
for call, count in ipairs { 2, 60 } do
  local prompts = {}
  for p = 1, count do
    prompts[p] = {}
    for i = 1, 20 + p * 37 % 300 do prompts[p][i] = (p + i * i) % 101 end
  end
  local groups = model:sample(prompts, { n = 2, max_tokens = 5, ignore_eos = true })
  result.homes[call] = model._sampler.engine.handle:counts().homes
  for p = 1, count, 7 do
    local sample = groups[p][2]
    local logp = model:score({ sample })[1].logp
    for i = #prompts[p] + 1, #logp do result.gap = math.max(result.gap, math.abs(logp[i] - sample.sample_logp[i])) end
  end
end
print(json.encode(result))
"""


@needs_mpi
def test_the_cache_is_divided_only_when_whole_copies_are_too_small(run_qhost, tmp_path):
    (tmp_path / "homes.lua").write_text(HOMES)
    result = run_qhost(
        "--device", "cpu", "--ranks", "2", "--parallel", "tp=2", "homes.lua", f"model={CASE}/model"
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == dict(homes=[1, 2], gap=0)


def test_a_rehearsal_says_what_it_leaves_out(run_qhost):
    result = run_qhost(
        "plan", "builtin:glm-mini", "--ranks", "4", "--parallel", "ep=4", "--rehearse", "tokens=40"
    )
    assert "excluding communication" in result.stdout, result.stderr


def test_a_rehearsal_times_rounds_of_drafts(run_qhost):
    settings = ["--rehearse", "--json", "tokens=8", "rank=2", "decode=1x1x8", "drafts=1,5"]
    (timing,) = json.loads(run_qhost("plan", ROOT / "tests/mtp_case", *settings).stdout)["rehearsal"][
        "timings"
    ]
    assert [found["drafts"] for found in timing["draft_rounds"]] == [1, 5]
    assert timing["draft_rounds"][1]["experts_hit"] > timing["experts_hit"]  # each draft has its own route


def test_a_rehearsal_times_its_shapes_and_counts_the_experts(run_qhost):
    def rehearse(*settings):
        flags = ["--ranks", "2", "--parallel", "tp=2,ep=2", "--rehearse", "--json", "tokens=8", "rank=4"]
        return json.loads(run_qhost("plan", "builtin:glm-mini", *flags, *settings).stdout)["rehearsal"]

    even = rehearse("decode=1x1x8,2x32x8", "train=2x20", "groups=1x4x8x12")
    timings = {timing["shape"]: timing for timing in even["timings"]}
    assert list(timings) == ["2x20", "1x4x8x12", "1x1x8", "2x32x8"]
    assert timings["1x1x8"]["experts_hit"] <= 2  # a token's picks
    assert timings["2x32x8"]["experts_hit"] == even["held_experts"] == 4
    assert timings["2x32x8"]["floor_seconds"] > timings["1x1x8"]["floor_seconds"] > 0
    assert even["grpo_step"]["shape"] == "2x32x8x12" and even["measured_gib"] > 0
    assert rehearse("decode=1x8x8", "skew=2")["timings"][0]["experts_hit"] < 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["--rehearse", "decode=1x16"],
            "decode= takes shapes like PROMPTSxSAMPLESxPROMPT_TOKENS, got '1x16'",
        ),
        (["--rehearse", "train=0x9"], "train= takes shapes like SEQUENCESxTOKENS"),
        (["--rehearse", "skew=-1"], "skew must be at least 0"),
        (["train=1x9"], "train= needs --rehearse"),
        (["--rehearse", "train=1x9", "drafts=1"], "drafts= needs decode="),
        (["--rehearse", "tokens=8", "drafts=1"], "drafts= needs a model with an MTP layer"),
    ],
)
def test_a_bad_rehearsal_is_refused(run_qhost, settings, message):
    result = run_qhost("plan", "builtin:glm-mini", *settings)
    assert result.returncode != 0 and message in result.stderr


@needs_mpi
def test_a_large_state_has_the_same_bytes_under_any_layout(run_qhost, tmp_path):
    """Its slices are long enough to be written past the page cache."""
    start = 'local policy = q.load("builtin:glm-mini"):lora { rank = 777, targets = "all" } '
    assert run_qhost("--device", "cpu", "-e", start + 'policy:save_state "alone"').returncode == 0
    again = start + 'policy:load_state "alone" policy:save_state "shared"'
    done = run_qhost("--device", "cpu", "--ranks", "4", "--parallel", "tp=2,ep=2", "-e", again)
    assert done.returncode == 0, done.stderr
    written = (tmp_path / "alone/adapter_model.safetensors").read_bytes()
    assert len(written) > 2**24 and written == (tmp_path / "shared/adapter_model.safetensors").read_bytes()
    for folder in "alone", "shared":
        assert (tmp_path / folder / "tensors.sfv").read_text().split()[1] == f"{zlib.crc32(written):08X}"

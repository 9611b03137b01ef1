"""Adapters in each of PEFT's layouts, and qhost merge. tools/reference/check_peft.py wrote the fixtures with PEFT."""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT
from safetensors.numpy import load_file, save_file

FIXTURES, CASES = ROOT / "tests/fixtures/peft", ROOT / "tests/cases"
TOKENS = json.loads((FIXTURES / "dense/expected.json").read_text())["tokens"]
EXPERTS = "base_model.model.model.layers.1.mlp.experts."
SCRIPT = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", from = "", tokens = "", train = false }
local model, batch = q.load(cfg.model), { { tokens = json.decode(cfg.tokens) } }
local policy = cfg.from == "" and model or model:lora { from = cfg.from }
if cfg.train then
  policy:backward(batch, function(t) return -t.logp:mean() end)
  policy:step { lr = 1e-2 }
  policy:save_state "state"
  policy = model:lora { from = cfg.from }
  policy:load_state "state"
end
print(json.encode(policy:score(batch)[1].logp))
for _, layout in ipairs(policy == model and {} or { "per_expert", "fused" }) do
  policy:save("saved/" .. layout, { layout = layout, dtype = "f32" })
end
"""


@pytest.fixture
def attempt(run_qhost, tmp_path):
    (tmp_path / "score.lua").write_text(SCRIPT)

    def run(model, adapter="", *more):
        model = CASES / model / "model" if (CASES / model).is_dir() else model
        return run_qhost(
            "--device", "cpu", "score.lua", f"model={model}", f"from={adapter}", f"tokens={TOKENS}", *more
        )

    return run


@pytest.fixture
def score(attempt):
    def run(*arguments):
        result = attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def close_to(values, tolerance=1e-4):
    return pytest.approx(values, abs=tolerance)


def read(folder):
    return load_file(folder / "adapter_model.safetensors"), json.loads(
        (folder / "adapter_config.json").read_text()
    )


def write(folder, tensors, config):
    folder.mkdir()
    save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_what_peft_wrote_reads_saves_and_merges_to_its_log_probs(run_qhost, score, tmp_path, name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    case, wanted = expected["case"], close_to(expected["logp"])
    assert score(case) != close_to(expected["logp"], 1e-2)
    assert score(case, FIXTURES / name) == wanted
    shutil.move(tmp_path / "saved", tmp_path / "first")
    assert score(case, "first/per_expert") == wanted
    assert score(case, "first/fused") == wanted
    assert (
        run_qhost("merge", CASES / case / "model", FIXTURES / name, "merged", "--dtype", "f32").returncode
        == 0
    )
    assert score("merged") == wanted


@pytest.mark.parametrize("case", ["qwen3_5_moe", "qwen3_5"], ids=["wrapped", "bare"])
def test_keys_may_be_those_of_the_wrapper_or_of_its_text_model(attempt, score, tmp_path, case):
    score(case, CASES / case / "adapter")
    tensors, config = read(tmp_path / "saved/fused")
    own, other = "model.layers.", "model.language_model.layers."
    if case == "qwen3_5_moe":
        own, other = other, own
    config["alpha_pattern"] = config.get("alpha_pattern", {}) | {f"^{own}0.linear_attn.out_proj": 19}
    wanted = score(case, write(tmp_path / "own", tensors, config))
    assert wanted != close_to(score(case, CASES / case / "adapter"), 1e-2)

    renamed = {key.replace(own, other): value for key, value in tensors.items()}
    config = json.loads(json.dumps(config).replace(own, other))
    assert score(case, write(tmp_path / "other", renamed, config)) == wanted
    assert "under two names" in attempt(case, write(tmp_path / "both", tensors | renamed, config)).stderr


def test_the_fused_layout_is_pefts(score, tmp_path):
    score("qwen3_moe", FIXTURES / "down_alone")
    ours, theirs = read(tmp_path / "saved/fused")[0], read(FIXTURES / "down_alone")[0]
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")
def test_ranks_read_and_write_the_same_files(score, tmp_path):
    alone = score("glm_sharded", FIXTURES / "fused")
    shutil.move(tmp_path / "saved", tmp_path / "alone")
    assert score(
        "glm_sharded", FIXTURES / "fused", "--ranks", "4", "--parallel", "tp=2,ep=2,etp=2"
    ) == close_to(alone)
    for path in (tmp_path / "alone").glob("*/*"):
        assert path.read_bytes() == (tmp_path / "saved" / path.relative_to(tmp_path / "alone")).read_bytes()


def test_an_adapter_with_patterns_trains_and_resumes(score):
    trained = score("llama", FIXTURES / "dense", "train=true")
    assert sum(trained) > sum(score("llama", FIXTURES / "dense"))
    assert score("llama", "state") == trained


def test_fused_factors_from_before_peft_0_19_are_transposed(score, tmp_path):
    tensors, config = read(FIXTURES / "fused")
    for stem in (EXPERTS, EXPERTS + "base_layer."):
        a, b = tensors[stem + "lora_A.weight"], tensors[stem + "lora_B.weight"]
        tensors[stem + "lora_A.weight"] = b.reshape(len(b), -1, 4).transpose(2, 1, 0).reshape(-1, len(b))
        tensors[stem + "lora_B.weight"] = (
            a.reshape(4, -1, a.shape[1]).transpose(2, 1, 0).reshape(a.shape[1], -1)
        )
    old = write(tmp_path / "old", tensors, config | dict(peft_version="0.18.1"))
    assert score("glm_sharded", old) == score("glm_sharded", FIXTURES / "fused")


def random_factor(rng, *shape):
    return (rng.integers(-64, 64, shape) / 256).astype(np.float32)  # exact in bf16


def test_shared_outer_factors_are_read_and_stay_shared(score, tmp_path):
    rng, stacked, each = np.random.default_rng(0), {}, {}
    for leaf, a, b in [("gate_proj", (1, 2, 48), (4, 64, 2)), ("down_proj", (4, 2, 64), (1, 48, 2))]:
        for side, shape in (("A", a), ("B", b)):
            values = stacked[f"{EXPERTS}{leaf}.lora_{side}.weight"] = random_factor(rng, *shape)
            each |= {f"{EXPERTS}{e}.{leaf}.lora_{side}.weight": values[e % len(values)] for e in range(4)}
    config = dict(r=2, lora_alpha=4)
    wanted = score("glm_sharded", write(tmp_path / "each", each, config))
    assert score("glm_sharded", write(tmp_path / "stacked", stacked, config)) == close_to(wanted)
    score("glm_sharded", "stacked", "train=true")
    first, last = (read(tmp_path / "state")[0][f"{EXPERTS}{e}.gate_proj.lora_A.weight"] for e in (0, 3))
    assert np.array_equal(first, last) and not np.array_equal(
        first, each[f"{EXPERTS}0.gate_proj.lora_A.weight"]
    )


def test_each_expert_may_have_its_own_rank_and_alpha(score, tmp_path):
    rng, own, uniform = np.random.default_rng(1), {}, {}
    for expert, (rank, alpha) in enumerate([(2, 2), (4, 2), (1, 2), (2, 8)]):
        stem, a, b = (
            f"{EXPERTS}{expert}.up_proj.lora_",
            random_factor(rng, rank, 48),
            random_factor(rng, 64, rank),
        )
        own |= {stem + "A.weight": a, stem + "B.weight": b}
        uniform[stem + "A.weight"] = np.pad(a, [(0, 4 - rank), (0, 0)])
        uniform[stem + "B.weight"] = np.pad(b, [(0, 0), (0, 4 - rank)]) * np.float32(alpha / rank)
    patterns = dict(rank_pattern={"1.up_proj": 4, "experts.2.up_proj": 1}, alpha_pattern={"[3]\\.up_proj": 8})
    wanted = score("glm_sharded", write(tmp_path / "uniform", uniform, dict(r=4, lora_alpha=4)))
    assert score("glm_sharded", write(tmp_path / "own", own, dict(r=2, lora_alpha=2) | patterns)) == close_to(
        wanted
    )


FAULTS = {
    "rank_pattern: '(' isn't a regular expression": lambda t, c: c.update(rank_pattern={"(": 2}),
    "rank_pattern: up_proj must be an integer": lambda t, c: c.update(rank_pattern={"up_proj": 1.5}),
    "alpha_pattern must be an object": lambda t, c: c.update(alpha_pattern=[1]),
    "takes too long": lambda t, c: c["rank_pattern"].update({r"(.*)*(.*)*(.*)*\d\d\d": 1}),
    "base_layer.lora_A.weight has shape [16, 48], expected [8, 48]": lambda t, c: c.update(rank_pattern={}),
    "experts.lora_B.weight matches no": lambda t, c: t.pop(EXPERTS + "lora_A.weight"),
    "must have shape [1 or 4, 2, 48]": lambda t, c: (
        [t.pop(key) for key in list(t) if key.startswith(EXPERTS)],
        t.update({EXPERTS + "up_proj.lora_A.weight": np.zeros((3, 2, 48), np.float32)}),
    ),
    "init_lora_weights=pissa_niter_4 belongs on": lambda t, c: c.update(init_lora_weights="pissa_niter_4"),
    "use_dora isn't supported": lambda t, c: c.update(use_dora=True),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_merge_leaves_nothing(attempt, run_qhost, tmp_path, message):
    tensors, config = read(FIXTURES / "fused")
    FAULTS[message](tensors, config)
    faulty = write(tmp_path / "faulty", tensors, config)
    for result in (
        attempt("glm_sharded", faulty),
        run_qhost("merge", CASES / "glm_sharded/model", faulty, "merged"),
    ):
        assert result.returncode == 1
        assert message in result.stderr
    assert not (tmp_path / "merged").exists()


def test_merge_writes_bf16_and_keeps_the_rest_of_the_config(run_qhost, score, tmp_path):
    case = CASES / "glm_moe_dsa"
    model = shutil.copytree(case / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {
        "note": 'a "}," and \\',
        "ratio": 1.0,
        "none": {},
    }
    (model / "config.json").write_text(json.dumps(config))
    assert run_qhost("merge", model, case / "adapter", "merged").returncode == 0
    written = json.loads((tmp_path / "merged/config.json").read_text())
    del config["quantization_config"]
    assert written == config and isinstance(written["ratio"], float)
    assert b"_scale" not in (tmp_path / "merged/model.safetensors").read_bytes()
    assert np.median(np.abs(np.subtract(score("merged"), score("glm_moe_dsa", case / "adapter")))) < 0.005
    assert "isn't an empty folder" in run_qhost("merge", model, case / "adapter", "merged").stderr

    (tmp_path / "merged/config.json").write_text(json.dumps(config | dict(quantization_config=None)))
    assert run_qhost("quantize", "merged", "again").returncode == 0
    assert (tmp_path / "again/config.json").read_text().count("quantization_config") == 1

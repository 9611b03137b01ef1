"""Users' family files in each command, stacked experts, FP8, and what is refused before a download."""

import json
import os
import re
import shutil
import struct

import pytest
from conftest import ROOT
from mock_hub import MODEL, MockHub
from test_checkpoints import SCORE, edit_config, edit_tensors, read_tensors, set_first
from test_sharding import needs_mpi

CASES = ROOT / "tests/cases"
QUANTIZED = '"model", { quantize = "nvfp4" }'


@pytest.fixture
def succeed(run_qhost):
    def run(*arguments):
        result = run_qhost("--device", "cpu", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def score(succeed):
    return lambda load, *flags: [float(line) for line in succeed(*flags, "-e", SCORE % load).split()]


@pytest.fixture
def copy_case(tmp_path):
    return lambda case: shutil.copytree(CASES / case / "model", tmp_path / "model")


@pytest.fixture
def unknown(copy_case, tmp_path):
    """The folder `model`, which only own.lua describes."""
    edit_config(copy_case("granitemoe"), model_type="mine")
    shutil.copy(ROOT / "lua/qhost/families/granitemoe.lua", tmp_path / "own.lua")


@needs_mpi
def test_a_family_file_reaches_every_rank(unknown, score):
    own = score('"model", { family = "own.lua" }', "--ranks", "2", "--parallel", "tp=2")
    assert own == pytest.approx(score(f'"{CASES}/granitemoe/model"'), abs=1e-4)


def test_a_family_file_reaches_each_command(unknown, run_qhost, succeed, score):
    assert "give a family file" in run_qhost("plan", "model").stderr
    assert succeed("plan", "model", "--family", "own.lua") == succeed("plan", "model", "family=own.lua")
    succeed("quantize", "model", "small", "--family", "own.lua")
    assert score('"small", { family = "own.lua" }') == score(
        '"model", { family = "own.lua", quantize = "nvfp4" }'
    )
    succeed("merge", "model", CASES / "granitemoe/adapter", "merged", "--family", "own.lua")
    succeed("-e", 'require("qhost").config {} require("qhost").load "merged"', "family=own.lua")


def test_a_plan_follows_the_description_and_not_the_config(unknown, succeed, tmp_path):
    def floors():
        text = succeed("plan", "model", "--family", "own.lua", "--rehearse", "--json", "tokens=8")
        return re.findall(r'"\w*floor\w*": *([^,}]+)', text)

    usual, family = floors(), tmp_path / "own.lua"
    family.write_text(family.read_text().replace('"num_experts_per_tok"', '"moe_k"'))
    edit_config(tmp_path / "model", num_experts_per_tok=None, moe_k=2, kv_lora_rank=16)
    assert usual and floors() == usual


def test_a_plan_keeps_to_a_short_model_s_positions(succeed, tmp_path):
    shutil.copytree(CASES / "llama/model", tmp_path / "model")
    edit_config(tmp_path / "model", max_position_embeddings=512)
    assert "one sequence of 512 tokens" in succeed("plan", "model")


def test_a_dense_model_can_be_rehearsed(succeed):
    assert "its floor" in succeed("plan", CASES / "llama/model", "--rehearse", "tokens=8", "decode=1x2x8")


TRAIN = """
local q = require "qhost"
local cfg = q.config { out = "run", steps = 1 }
for _ in q.run(q.load("model"):lora { rank = 1 }, cfg):steps(cfg.steps) do end
"""


def test_a_resume_notices_an_edited_family_file(unknown, run_qhost, tmp_path):
    def warns(steps, family):
        result = run_qhost("--device", "cpu", "train.lua", f"steps={steps}", f"family={family}")
        assert result.returncode == 0, result.stderr
        return "the family file has changed" in result.stderr

    (tmp_path / "train.lua").write_text(TRAIN)
    assert not warns(1, "own.lua")
    moved = (tmp_path / "own.lua").rename(tmp_path / "moved.lua")
    assert not warns(2, "moved.lua")
    moved.write_text(moved.read_text().replace("norm_topk_prob = true", "norm_topk_prob = false"))
    assert warns(3, "moved.lua")


@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss_bf16"])
@pytest.mark.parametrize("modules", ["experts", "up_proj", "down_proj"])
def test_stacked_experts_are_quantized_and_stacked_again(copy_case, succeed, score, tmp_path, modules, case):
    source = read_tensors(copy_case(case))
    succeed("quantize", "model", "small", "--modules", modules)
    assert (
        score('"small"')
        == score(f'"model", {{ quantize = "nvfp4", modules = "{modules}" }}')
        != score('"model"')
    )
    succeed("-e", 'require("qhost").load("small"):lora({ rank = 1, targets = "o_proj" }):save "zeros"')
    succeed("merge", "small", "zeros", "merged", "--dtype", "f32")
    shapes = {name: shape for name, (_, shape, _) in read_tensors(tmp_path / "merged").items()}
    assert shapes == {name: shape for name, (_, shape, _) in source.items()}
    assert score('"merged"') == pytest.approx(score('"small"'), abs=1e-4)


@pytest.mark.parametrize(
    "case", ["granitemoe", "deepseek_v32", "glm_mixed", "llava", "qwen3_5_moe", "gpt_oss"]
)
def test_a_merge_has_the_references_log_probs(succeed, tmp_path, case):
    succeed("merge", CASES / case / "model", CASES / case / "adapter", "merged", "--dtype", "f32")
    assert {dtype for dtype, _, _ in read_tensors(tmp_path / "merged").values()} <= {"F32", "BF16"}
    wanted = json.loads((CASES / case / "expected.json").read_text())["batch"][1]
    tokens = ",".join(map(str, wanted["tokens"]))
    code = f'print(unpack(require("qhost").load("merged"):score({{{{ tokens = {{{tokens}}} }}}})[1].logp))'
    assert [float(word) for word in succeed("-e", code).split()] == pytest.approx(wanted["logp"], abs=1e-3)


def add_draft_layer(tensors):
    for name in [name for name in tensors if ".layers.1." in name]:
        tensors[name.replace(".layers.1.", ".layers.2.")] = tensors[name]


def test_fp8_is_a_source_for_nvfp4(copy_case, succeed, score, run_qhost, tmp_path):
    edit_tensors(copy_case("deepseek_v32"), add_draft_layer)
    succeed("quantize", "model", "small")
    written = read_tensors(tmp_path / "small")
    assert not [name for name in written if name.endswith("_inv")]
    assert written["model.layers.1.mlp.experts.3.up_proj.weight"][0] == "U8"
    assert written["model.layers.2.mlp.experts.3.up_proj.weight"][0] == "BF16"
    assert score('"small"') == pytest.approx(score(QUANTIZED), abs=0.02)  # the rest is rounded to bf16
    assert score(QUANTIZED) != pytest.approx(score('"model"'), abs=0.02)
    assert "quantized already" in run_qhost("quantize", "small", "again").stderr


def test_the_plan_says_that_fp8_is_widened(copy_case, succeed):
    folder = copy_case("deepseek_v32")
    assert "FP8 matrices are widened to bf16" in succeed("plan", "model", "tokens=8")
    fp8 = json.loads(succeed("plan", "model", "tokens=8", "--json"))
    edit_config(folder, quantization_config=None)
    assert (
        fp8["base_gib_per_rank"]
        == json.loads(succeed("plan", "model", "tokens=8", "--json"))["base_gib_per_rank"]
    )


DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(("span", "code", "rounded"), [(17, 1, 0), (19, 4, 0), (19, 3, 32), (120, 7, 32)])
def test_mxfp4_is_exact_or_says_what_it_rounds(run_qhost, copy_case, tmp_path, span, code, rounded):
    def change(tensors):  # the first block's scale, beside the largest
        set_first(f"{DOWN}_scales", bytes([127 - span, 127]))(tensors)
        set_first(f"{DOWN}_blocks", bytes([code * 17] * 16))(tensors)

    edit_tensors(copy_case("gpt_oss"), change)
    save = 'require("qhost").load("model"):lora({ rank = 1, targets = "o_proj" }):save "zeros"'
    for result in (
        run_qhost("--device", "cpu", "-e", save),
        run_qhost("merge", "model", "zeros", "merged", "--dtype", "f32"),
    ):
        assert result.returncode == 0, result.stderr
        assert re.findall(r"rounded (\d+) MXFP4 weights", result.stderr) == [str(rounded)][:rounded]
    (got,) = struct.unpack_from("<f", read_tensors(tmp_path / "merged")[DOWN][2])
    assert abs(got - [0, 0.5, 1, 1.5, 2, 3, 4, 6][code] * 2**-span) <= (2**-19 if rounded else 0)


def test_mxfp4_counts_as_quantized(copy_case, succeed, score, run_qhost):
    folder = copy_case("gpt_oss")
    assert "quantized already" in run_qhost("quantize", "model", "small").stderr
    assert score('"model", { activations = "nvfp4" }') == score(
        '"model", { activations = "nvfp4", input_scale = "dynamic" }'
    )
    packed = json.loads(succeed("plan", "model", "tokens=8", "--json"))["base_gib_per_rank"]
    edit_config(folder, quantization_config=None)
    assert (
        packed
        == json.loads(succeed("plan", "model", "tokens=8", "--json", "quantize=nvfp4"))["base_gib_per_rank"]
    )


def test_gpt_oss_defaults_are_those_of_transformers(copy_case, score):
    folder = copy_case("gpt_oss")
    given = score('"model"')
    edit_config(
        folder,
        **dict.fromkeys(["layer_types", "rope_parameters", "attention_bias", "swiglu_alpha", "rms_norm_eps"]),
    )
    assert score('"model"') == given


O_PROJ, STACK = "model.layers.0.self_attn.o_proj", "model.layers.1.block_sparse_moe.input_linear.weight"
FAULTS = [
    ("deepseek_v32", lambda t: t.pop(f"{O_PROJ}.weight_scale_inv"), f"{O_PROJ}.weight_scale is missing"),
    ("deepseek_v32", set_first(f"{O_PROJ}.weight", b"\xff"), "holds a value that isn't finite"),
    (
        "qwen2",
        lambda t: t.update({f"{O_PROJ}.weight_scale": ["F32", [3], bytes(12)]}),
        "must have one scale, or",
    ),
    (
        "qwen3_5",
        lambda t: next(v for k, v in t.items() if "conv1d" in k).__setitem__(1, [4, 1, 160]),
        "conv1d.weight must have shape [160, 1, 4]",
    ),
    ("granitemoe", lambda t: t.pop(STACK), f"{STACK} is missing"),
    ("granitemoe", lambda t: t[STACK].__setitem__(1, [2, 128, 64]), "must have shape [4, 64, 64]"),
    ("gpt_oss", lambda t: t.pop(f"{DOWN}_scales"), f"{DOWN}_scales is missing"),
    ("gpt_oss", lambda t: t.pop(f"{DOWN}_bias"), f"{DOWN}_bias is missing"),
    ("gpt_oss", lambda t: t[f"{DOWN}_blocks"].__setitem__(1, [4, 64, 48]), "must have shape [4, 64, 3, 16]"),
    ("gpt_oss", lambda t: t[f"{DOWN}_scales"].__setitem__(0, "I8"), "but MXFP4 needs U8"),
    ("gpt_oss", set_first(f"{DOWN}_scales", b"\xff"), "holds a scale that is NaN"),
    ("gpt_oss", lambda t: t.update({DOWN: ["BF16", [4, 96, 64], bytes(49152)]}), "has no place in the model"),
    ("llava", lambda t: t.update({"lm_head.weight": t["language_model.lm_head.weight"]}), "under two names"),
]


@pytest.mark.parametrize(("case", "change", "message"), FAULTS)
def test_a_fault_is_named(run_qhost, copy_case, case, change, message):
    edit_tensors(copy_case(case), change)
    result = run_qhost("-e", SCORE % '"model"')
    assert result.returncode == 1
    assert message in result.stderr


HUGE = dict(hidden_size=8192, moe_intermediate_size=8192, n_routed_experts=64)


@pytest.mark.parametrize(
    ("fields", "headers", "message"),
    [
        (dict(model_type="gpt2"), {}, "unknown architecture"),
        (dict(quantization_config=dict(quant_method="gptq")), {}, "quant_method 'gptq'"),
        (HUGE, {}, "out of cpu memory: 7.1"),  # as NVFP4, which only hf_quant_config.json says
        ({}, {"X-Linked-Size": 10**15}, "its weights need 2000000.0 GB more"),
        ({}, {}, None),
    ],
)
def test_weights_are_fetched_only_if_they_can_load(run_qhost, copy_case, tmp_path, fields, headers, message):
    folder = copy_case("glm4_moe")
    edit_config(folder, **fields)
    hub = MockHub()
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
    hub.large_headers = headers
    environment = dict(
        PATH=os.environ["PATH"], HF_ENDPOINT=hub.address(hub.front), HF_HOME=str(tmp_path / "home")
    )
    result = run_qhost(
        "--device", "cpu", "-e", SCORE % f'"{MODEL}", {{ max_memory_gib = 1 }}', env=environment
    )
    hub.close()
    shards = [name for name in hub.downloads() if name.endswith(".safetensors")]
    if message:
        assert message in result.stderr and not shards
    else:
        assert result.returncode == 0 and len(shards) == 2, result.stderr

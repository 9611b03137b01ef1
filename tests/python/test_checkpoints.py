"""Reading model folders, faulty ones included, and writing them with `qhost quantize`."""

import json
import shutil
import struct

import numpy as np
import pytest
from conftest import ROOT

UP = "model.layers.1.mlp.experts.2.up_proj"
SCORE = """
local model = require("qhost").load(%s)
for _, logp in ipairs(model:score({ { tokens = { 5, 9, 30, 2, 44 } } })[1].logp) do print(("%%.9g"):format(logp)) end
"""


def read_tensors(folder):
    """name: [dtype, shape, bytes]"""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, info in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, end = info["data_offsets"]
                tensors[name] = [info["dtype"], info["shape"], data[start + first : start + end]]
    return tensors


def write_tensors(folder, tensors):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    header, size = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=[size, size + len(data)])
        size += len(data)
    text = json.dumps(header).encode()
    body = b"".join(data for _, _, data in tensors.values())
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)


def floats(tensor):
    _, shape, data = tensor
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, change):
    tensors = read_tensors(folder)
    change(tensors)
    write_tensors(folder, tensors)


@pytest.fixture
def copy_case(tmp_path):
    return lambda case: shutil.copytree(ROOT / "tests/cases" / case / "model", tmp_path / "model")


@pytest.fixture
def score(run_qhost):
    def run(arguments):
        result = run_qhost("--device", "cpu", "-e", SCORE % arguments)
        assert result.returncode == 0, result.stderr
        return [float(line) for line in result.stdout.split()]

    return run


def set_first(name, data):
    def change(tensors):
        tensors[name][2] = data + tensors[name][2][len(data) :]

    return change


def cut_shard(folder):
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])


def escape_index(folder):
    (folder / "model.safetensors.index.json").write_text(
        json.dumps(dict(weight_map=dict(a="../x.safetensors")))
    )


FAULTS = {
    "config.json: No such file": lambda f: (f / "config.json").unlink(),
    "config.json: not valid JSON": lambda f: (f / "config.json").write_text("{,"),
    "unknown architecture: model_type is 'gpt2'": lambda f: edit_config(f, model_type="gpt2"),
    "hidden_size must be an integer": lambda f: edit_config(f, hidden_size="48"),
    "kv_lora_rank is missing": lambda f: edit_config(f, kv_lora_rank=None),
    "num_experts_per_tok must be": lambda f: edit_config(f, num_experts_per_tok=5),
    "rope_type 'longrope'": lambda f: edit_config(f, rope_parameters=dict(rope_type="longrope")),
    "hidden_act 'gelu'": lambda f: edit_config(f, hidden_act="gelu"),
    "quant_method 'awq'": lambda f: edit_config(f, quantization_config=dict(quant_method="awq")),
    "layer 0 has no indexer": lambda f: edit_config(f, indexer_types=["shared"] * 4),
    "embed_tokens.weight has shape [67, 48], expected [67, 64]": lambda f: edit_config(f, hidden_size=64),
    "00001-of-00002.safetensors: No such file": lambda f: (f / "model-00001-of-00002.safetensors").unlink(),
    "neither model.safetensors nor": lambda f: (f / "model.safetensors.index.json").unlink(),
    "not a safetensors file": lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
    "cut short": cut_shard,
    "a shard outside it": escape_index,
    f"{UP}.weight_scale_2 is missing": lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.weight_scale_2")),
    f"{UP}.weight_scale is missing": lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.weight_scale")),
    "negative or NaN": lambda f: edit_tensors(f, set_first(f"{UP}.weight_scale", b"\x7f")),
    "lm_head.weight holds a value that isn't finite": lambda f: edit_tensors(
        f, set_first("lm_head.weight", b"\xc0\x7f")
    ),
    "lm_head.bias has no place": lambda f: edit_tensors(
        f, lambda t: t.update({"lm_head.bias": t["model.norm.weight"]})
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(run_qhost, copy_case, message):
    FAULTS[message](copy_case("glm_moe_dsa"))
    result = run_qhost("-e", SCORE % '"model"')
    assert result.returncode == 1
    assert message in result.stderr


def test_other_float_types_load_exactly(copy_case, score):
    folder = copy_case("llama")
    tensors = read_tensors(folder)
    values = {name: floats(tensor) for name, tensor in tensors.items()}
    expected = score('"model"')
    write_tensors(folder, {name: ["F32", list(v.shape), v.tobytes()] for name, v in values.items()})
    assert score('"model"') == expected
    write_tensors(
        folder, {name: ["F16", list(v.shape), v.astype(np.float16).tobytes()] for name, v in values.items()}
    )
    assert score('"model"') == pytest.approx(expected, abs=1e-5)  # F16 lacks a few of the smallest values


def test_a_stored_head_counts_although_the_config_ties_it(copy_case, score):
    folder = copy_case("llama")
    expected = score('"model"')
    edit_config(folder, tie_word_embeddings=True)
    assert score('"model"') == expected
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    with_a_copy = score('"model"')
    edit_tensors(folder, lambda t: t.pop("lm_head.weight"))
    assert score('"model"') == with_a_copy != expected


def test_legacy_rope_fields(copy_case, score):
    folder = copy_case("llama")
    expected, rope = score('"model"'), json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_config(folder, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert score('"model"') == expected


def nearest_even(values, grid):
    """The index in `grid` of each value's nearest, a tie going to the even index."""
    order = np.argsort(np.arange(len(grid)) % 2, kind="stable")
    return order[np.abs(values[..., None].astype(np.float64) - grid[order]).argmin(-1)].astype(np.uint8)


def reference_nvfp4(weight, largest):
    e4m3 = np.array(
        [(b & 7) * 2.0**-9 if b < 8 else (8 + (b & 7)) * 2.0 ** ((b >> 3) - 10) for b in range(127)]
    )
    tensor_scale = largest / np.float32(6 * 448)
    blocks = weight.reshape(len(weight), -1, 16)
    scales = nearest_even((np.abs(blocks).max(-1) / (6 * tensor_scale)).clip(2**-9, 448), e4m3)
    values = (blocks / (e4m3[scales].astype(np.float32) * tensor_scale)[..., None]).reshape(weight.shape)
    codes = (
        nearest_even(np.abs(values), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]))
        | (values < 0).astype(np.uint8) << 3
    )
    return (codes[:, 0::2] | codes[:, 1::2] << 4).tobytes(), scales.tobytes(), tensor_scale.tobytes()


def test_quantize_writes_modelopt_nvfp4(run_qhost, copy_case, score, tmp_path):
    source = read_tensors(copy_case("llama"))
    assert run_qhost("quantize", "model", "out").returncode == 0
    written = read_tensors(tmp_path / "out")
    for name, tensor in source.items():
        if ".mlp." not in name or name.endswith(".bias"):
            assert written[name] == tensor
            continue
        fused = {name.replace("gate_", "up_"), name.replace("up_", "gate_")}
        expected = reference_nvfp4(floats(tensor), max(np.abs(floats(source[n])).max() for n in fused))
        parts = [written[name + suffix] for suffix in ("", "_scale", "_scale_2")]
        assert [part[0] for part in parts] == ["U8", "F8_E4M3", "F32"]
        assert tuple(part[2] for part in parts) == expected
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config.pop("quantization_config")["quant_algo"] == "NVFP4"
    assert repr(config) == repr(json.loads((tmp_path / "model/config.json").read_text()))
    assert score('"out"') == score('"model", { quantize = "nvfp4" }') != score('"model"')


def test_quantize_takes_a_choice_of_modules(run_qhost, copy_case, score, tmp_path):
    copy_case("llama")
    assert run_qhost("quantize", "model", "out", "--modules", "layers.1.self_attn.o_proj").returncode == 0
    assert [name for name in read_tensors(tmp_path / "out") if name.endswith("_scale_2")] == [
        "model.layers.1.self_attn.o_proj.weight_scale_2"
    ]
    assert score('"out"') == score('"model", { quantize = "nvfp4", modules = "layers.1.self_attn.o_proj" }')


def test_quantize_takes_the_routed_experts_of_a_mixture(run_qhost, copy_case, score, tmp_path):
    folder = copy_case("glm_moe_dsa")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    draw = 'require "qhost.model.declare"("model"):export(1, {}, "model", 1e9)'
    assert run_qhost("-e", draw).returncode == 0
    edit_tensors(folder, lambda t: t.update({"model.layers.4.enorm.weight": t["model.norm.weight"]}))
    assert run_qhost("quantize", "model", "out").returncode == 0
    written = read_tensors(tmp_path / "out")
    quantized = {name for name, (dtype, _, _) in written.items() if dtype == "U8"}
    assert quantized == {name for name in read_tensors(folder) if ".experts." in name} != set()
    assert "model.layers.4.enorm.weight" in written  # the draft layer stays, for servers that use it
    assert score('"out"') == score('"model", { quantize = "nvfp4" }') != score('"model"')


def test_quantize_loses_nothing(run_qhost, copy_case, tmp_path):
    folder = copy_case("llama")
    before = read_tensors(folder)
    assert "isn't an empty folder" in run_qhost("quantize", "model", "model").stderr
    assert read_tensors(folder) == before
    assert "did you mean 'mlp'" in run_qhost("quantize", "model", "out", "--modules", "mpl").stderr
    assert not (tmp_path / "out").exists()


def test_shards_read_as_one_file_does(run_qhost, copy_case, score, tmp_path):
    shutil.copytree(copy_case("llama"), tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors*"))
    export = 'require "qhost.model.declare"("model"):export("model", {}, "out", 20000)'
    assert run_qhost("-e", export).returncode == 0
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 2
    assert score('"out"') == score('"model"')


def test_the_builtin_model_is_a_real_checkpoint(run_qhost, tmp_path):
    result = run_qhost("-e", 'print(require("qhost").load("builtin:glm-mini").folder)')
    tensors = read_tensors(tmp_path / result.stdout.strip())
    assert (
        {name for name, (dtype, _, _) in tensors.items() if dtype == "U8"}
        == {name for name in tensors if ".experts." in name and name.endswith(".weight")}
        != set()
    )


W4A4 = '"model", { activations = "nvfp4" }'
W4A4_FAULTS = {
    "is missing": lambda t: t.pop(f"{UP}.input_scale"),
    "is 0, which is no scale": set_first(f"{UP}.input_scale", struct.pack("<f", 0)),
    "is -1, which is no scale": set_first(f"{UP}.input_scale", struct.pack("<f", -1)),
    "holds a value that isn't finite": set_first(f"{UP}.input_scale", struct.pack("<f", float("nan"))),
}


@pytest.mark.parametrize("message", W4A4_FAULTS)
def test_pitfall_10_w4a4_names_a_bad_input_scale(run_qhost, copy_case, score, message):
    edit_tensors(copy_case("glm_moe_dsa"), W4A4_FAULTS[message])
    result = run_qhost("-e", SCORE % W4A4)
    assert result.returncode == 1
    assert f"{UP}.input_scale {message}" in result.stderr
    assert score('"model", { activations = "nvfp4", input_scale = "dynamic" }') != score('"model"')


def test_w4a4_on_weights_that_are_quantized_while_loading(run_qhost, score):
    load = '"builtin:glm-mini-bf16", { activations = "nvfp4", %s }'
    assert "needs NVFP4 weights" in run_qhost("-e", SCORE % (load % "")).stderr
    refused = run_qhost("-e", SCORE % (load % 'quantize = "nvfp4", input_scale = "checkpoint"'))
    assert "experts.0.gate_proj is quantized while loading, so it has no input_scale" in refused.stderr
    dynamic = score(load % 'quantize = "nvfp4", input_scale = "dynamic"')
    plain = score('"builtin:glm-mini-bf16", { quantize = "nvfp4" }')
    assert score(load % 'quantize = "nvfp4"') == dynamic != plain

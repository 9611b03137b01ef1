"""Faults that other trainers have had. 18 and 19, on resuming, are in tests/lua/checkpoint_test.lua."""

import shutil
import struct

import numpy as np
import pytest
from conftest import ROOT
from test_checkpoints import read_tensors, write_tensors
from test_ranks import numbers, start  # noqa: F401
from test_sharding import needs_mpi

CASE = ROOT / "tests/cases/glm_sharded"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantize(tensors, module):
    """Replaces an NVFP4 module by its values in fp32."""
    _, (rows, _), packed = tensors[f"{module}.weight"]
    codes = np.frombuffer(packed, np.uint8)
    blocks = E2M1[np.stack([codes & 15, codes >> 4], axis=1)].reshape(-1, 16)
    scales = np.frombuffer(tensors.pop(f"{module}.weight_scale")[2], np.uint8).astype(int)
    exponents, fractions = scales >> 3, (scales & 7) / 8
    scales = np.where(exponents > 0, (1 + fractions) * 2.0 ** (exponents - 7), fractions / 64)
    (tensor_scale,) = struct.unpack("<f", tensors.pop(f"{module}.weight_scale_2")[2])
    values = (blocks * scales[:, None] * tensor_scale).astype(np.float32).reshape(rows, -1)
    tensors[f"{module}.weight"] = ["F32", list(values.shape), values.tobytes()]


def test_pitfall_9_gate_and_up_keep_their_own_global_scales(run_qhost, tmp_path):
    def score(tensors):
        write_tensors(tmp_path / "model", tensors)
        code = 'print(unpack(q.load("model"):score({ { tokens = { 5, 9, 30, 2, 44 } } })[1].logp))'
        done = run_qhost("--device", "cpu", "-e", code)
        assert done.returncode == 0, done.stderr
        return [float(word) for word in done.stdout.split()]

    shutil.copytree(CASE / "model", tmp_path / "model")
    tensors = read_tensors(tmp_path / "model")
    gates = [name for name in tensors if name.endswith("gate_proj.weight_scale_2")]

    def scale_ups(factor):
        for gate in gates:
            dtype, shape, data = tensors[gate]
            scale = struct.pack("<f", factor * struct.unpack("<f", data)[0])
            tensors[gate.replace("gate_proj", "up_proj")] = [dtype, shape, scale]

    scale_ups(1)
    with_the_gates_scale = score(tensors)
    scale_ups(10)
    quantized = score(tensors)
    for gate in gates:
        dequantize(tensors, gate.removesuffix(".weight_scale_2"))
        dequantize(tensors, gate.removesuffix("gate_proj.weight_scale_2") + "up_proj")
    assert quantized == pytest.approx(score(tensors), abs=1e-4)
    assert quantized != pytest.approx(with_the_gates_scale, abs=0.05)


@needs_mpi
def test_pitfall_17_a_state_saved_on_four_ranks_loads_whole_on_two(start, tmp_path):  # noqa: F811
    policy = 'policy = q.load("%s/model", { parallel = { %s } }):lora { rank = 2, seed = %d } '
    train = """policy:backward({ { tokens = { 5, 9, 30, 2, 44, 7, 8 } } }, function(t) return -t.logp:sum() end)
        policy:step { lr = 0.01 } policy:save_state "four" """
    numbers(start(policy % (CASE, "ep = 4", 1) + train, ranks=4))
    load = policy % (CASE, "tp = 2, etp = 2", 2) + 'policy:load_state "four" policy:save_state "two"'
    numbers(start(load, ranks=2))
    for name in "adapter_model", "adam_mean", "adam_variance":
        four, two = ((tmp_path / side / f"{name}.safetensors").read_bytes() for side in ("four", "two"))
        assert four == two

    (tmp_path / "masters").mkdir()
    shutil.move(tmp_path / "four/adapter_model.safetensors", tmp_path / "masters")
    tensors = read_tensors(tmp_path / "masters")
    write_tensors(
        tmp_path / "masters", {name: each for name, each in tensors.items() if "experts.3." not in name}
    )
    shutil.move(tmp_path / "masters/model.safetensors", tmp_path / "four/adapter_model.safetensors")
    status, _, errors = start(load, ranks=2).finish()
    assert status == 1 and "experts.3." in errors and "missing" in errors


@needs_mpi
def test_pitfall_20_skewed_lengths_an_empty_rank_and_unused_experts_strand_nobody(start):  # noqa: F811
    """test_ranks.py shows that the watch names a rank that is absent from a collective."""
    code = f"""
    local policy, long = q.load("{CASE}/model", {{ parallel = %s }}):lora {{ from = "{CASE}/adapter" }}, {{}}
    for i = 1, 60 do long[i] = i * i %% 59 end
    local one_row = {{ {{ tokens = {{ 7, 8 }} }} }}
    local skewed = {{ {{ tokens = long }}, {{ tokens = {{ 5, 6 }} }}, {{ tokens = {{ 9, 6, 3 }} }} }}
    for _, batch in ipairs {{ one_row, skewed }} do
      policy:backward(batch, function(t) return -t.logp:sum() end, {{ micro_batch_tokens = 2 }})
      print(policy:step({{ lr = 0 }}).grad_norm)
    end
    """
    assert numbers(start(code % "{ ep = 4 }", ranks=4)) == pytest.approx(
        numbers(start(code % "nil")), rel=1e-4
    )

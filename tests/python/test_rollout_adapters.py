"""What SGLang and vLLM need in order to load an adapter, and to read it rightly."""

import json
import re
from pathlib import Path

import pytest
from conftest import ROOT
from mock_rollout import ProcessedVllm, Refusal, SGLang
from rollout_fixtures import client, scorers, start  # noqa: F401
from test_checkpoints import read_tensors, write_tensors

SAMPLE = "show(gap(policy:sample({ { 5, 9 } }, { max_tokens = 6, ignore_eos = true })[1][1]))"


def test_sglang_may_have_another_key_for_loading(start, client, monkeypatch):  # noqa: F811
    server = start(SGLang, key="user")
    server.admin_key = "admin"
    assert (
        "set QHOST_ADMIN_API_KEY"
        in client([server], "rollout_retries=0", lua=SAMPLE, key="user", status=1).stderr
    )
    monkeypatch.setenv("QHOST_ADMIN_API_KEY", "admin")
    assert client([server], lua=SAMPLE, key="user").shown[0] < 1e-4
    assert server.loaded == {}


def test_adapters_are_pinned_where_sglang_asks(start, client):  # noqa: F811
    def require_pinning(path, body):
        if path == "/load_lora_adapter" and not body.get("pinned"):
            raise Refusal(
                400, {"success": False, "error_message": "DP-attention LoRA requires pinned adapters"}
            )

    server = start(SGLang)
    server.before = require_pinning
    assert max(client([server], lua=f"{SAMPLE} train() {SAMPLE}").shown) < 1e-4
    assert [body.get("pinned") for path, body in server.log if path == "/load_lora_adapter"] == [
        None,
        True,
        True,
    ]


def test_an_adapter_is_published_with_one_rank_and_scale_and_whole_experts(start, client, tmp_path):  # noqa: F811
    # Rank 2 and 3, two scales that use_rslora changes again, and experts with a down_proj alone.
    build = """
    for name, opts in pairs { a = { rank = 2, targets = "down_proj" }, b = { rank = 3, targets = "o_proj" } } do
      policy = model:lora(opts)
      train()
      policy:save(name)
    end
    """
    client([], lua=build)
    (folder := tmp_path / "odd").mkdir()
    write_tensors(folder, read_tensors(tmp_path / "a") | read_tensors(tmp_path / "b"))
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    config = dict(r=2, lora_alpha=1, use_rslora=True, rank_pattern={"o_proj": 3}, alpha_pattern={"o_proj": 2})
    (folder / "adapter_config.json").write_text(json.dumps(config))

    published = []

    def look(path, body):
        if path == "/v1/load_lora_adapter":
            seen = Path(body["lora_path"])
            published.append((json.loads((seen / "adapter_config.json").read_text()), read_tensors(seen)))

    server = start(ProcessedVllm)
    server.before = look
    assert client([server], lua='policy = model:lora { from = "odd" } ' + SAMPLE).shown[0] < 0.02
    ((config, tensors),) = published
    assert (config["r"], config["use_rslora"]) == (3, False)
    assert config["lora_alpha"] == pytest.approx(2 * 3**0.5)
    assert "rank_pattern" not in config and "alpha_pattern" not in config
    experts = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    assert {name.split(".")[-3] for name in experts} == {"gate_proj", "up_proj", "down_proj"}
    assert all(
        any(data) == ("down_proj" in name) for name, (_, _, data) in experts.items() if "lora_A" in name
    )


@pytest.mark.parametrize(
    ("case", "targets", "published"),
    [
        ("qwen3_5", "in_proj_z,in_proj_b", "in_proj_qkv in_proj_z in_proj_b in_proj_a"),
        ("qwen3", "v_proj,up_proj", "q_proj k_proj v_proj gate_proj up_proj"),
        ("qwen3", "o_proj,down_proj", "o_proj down_proj"),
        ("deepseek_v3", "q_a_proj,q_b_proj", "q_a_proj kv_a_proj_with_mqa q_b_proj"),
    ],
)
def test_modules_that_servers_fuse_are_published_together(start, client, case, targets, published):  # noqa: F811
    model, leaves = ROOT / f"tests/cases/{case}/model", set()

    def look(path, body):
        if path == "/v1/load_lora_adapter":
            leaves.update(name.split(".")[-3] for name in read_tensors(Path(body["lora_path"])))

    server = start(ProcessedVllm, model)
    server.before = look
    lua = f'policy = model:lora {{ rank = 2, targets = "{targets}" }} train() {SAMPLE}'
    assert client([server], lua=lua, model=model).shown[0] < 0.02
    assert leaves == set(published.split())


@pytest.mark.parametrize(
    ("case", "misreader", "other", "refused"),
    [
        ("glm_moe_dsa", ProcessedVllm, SGLang, "kv_b_proj"),
        ("deepseek_v32", ProcessedVllm, SGLang, "kv_b_proj"),
        ("gpt_oss", SGLang, ProcessedVllm, "gate_proj, up_proj"),
        ("qwen3_5", SGLang, ProcessedVllm, "in_proj_qkv, in_proj_z, in_proj_b, in_proj_a"),
        ("qwen3_5_moe", SGLang, ProcessedVllm, "in_proj_qkv, in_proj_z, in_proj_b, in_proj_a"),
    ],
)
def test_a_server_that_would_misread_a_module_is_refused(start, client, case, misreader, other, refused):  # noqa: F811
    model = ROOT / f"tests/cases/{case}/model"
    server = start(misreader, model)

    def sample(servers, targets, status=0):
        urls = ",".join(one.url for one in servers)
        lua = (
            f'policy = model:lora {{ rank = 2, targets = "{targets}", rollout = "{urls}" }} train() {SAMPLE}'
        )
        return client([], lua=lua, model=model, status=status)

    said = sample([server], "all", status=1).stderr
    assert f"{server.url}: it would misread this model's LoRA on {refused};" in said
    assert "is set aside" in sample([server, start(other, model)], "all").stderr
    assert not any("load_lora" in path for path, _ in server.log)
    assert sample([server], re.search(r"use targets=(\S+),", said)[1]).shown[0] < 0.02


def test_vllm_takes_kv_b_proj_without_sparse_attention(start, client):  # noqa: F811
    model = ROOT / "tests/cases/glm4_moe_lite/model"
    lua = f'policy = model:lora {{ rank = 2, targets = "kv_b_proj" }} train() {SAMPLE}'
    assert client([start(ProcessedVllm, model)], lua=lua, model=model).shown[0] < 0.02

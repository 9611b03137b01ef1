"""Runs GRPO against real vLLM servers on loopback, with tiny seeded models, and prints the log-prob gaps.

    python3 tools/check_vllm.py OUT [--models qwen3_moe glm_moe_dsa:bf16] [-- FLAG_FOR_VLLM ...]

It needs the `vllm` command. The servers start side by side, in eager mode, and share one GPU. A model's
experts are NVFP4 unless its name ends in :bf16. A failure stops no other check, and OUT keeps every log.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from multiprocessing.pool import ThreadPool
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("bench")))
from children import child, exit_with_parent

ROOT = Path(__file__).resolve().parents[1]
COMMON = dict(
    dtype="bfloat16",
    vocab_size=512,
    hidden_size=256,
    intermediate_size=512,
    hidden_act="silu",
    max_position_embeddings=4096,
    rms_norm_eps=1e-5,
    rope_parameters=dict(rope_type="default", rope_theta=1e6),
    tie_word_embeddings=False,
    eos_token_id=256,
)
GQA = dict(COMMON, num_hidden_layers=3, num_attention_heads=8, num_key_value_heads=4, head_dim=128)
MIXTURE = dict(moe_intermediate_size=256, num_experts_per_tok=4, norm_topk_prob=True)
GLM_MIXTURE = dict(
    MIXTURE,
    n_routed_experts=16,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    routed_scaling_factor=2.5,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    num_nextn_predict_layers=0,
)
# The sizes of a head, and the indexer's, are GLM-5.2's own, for which vLLM has kernels.
MLA = dict(
    COMMON | GLM_MIXTURE,
    num_hidden_layers=5,
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_nope_head_dim=192,
    qk_rope_head_dim=64,
    v_head_dim=256,
    rope_interleave=True,
)
INDEXER = dict(
    index_topk=2048,
    index_n_heads=32,
    index_head_dim=128,
    indexer_types=["full", "full", "shared", "shared", "full"],
    indexer_rope_interleave=True,
)
CONFIGS = {
    "qwen3": dict(GQA, architectures=["Qwen3ForCausalLM"]),
    "qwen3_moe": dict(GQA | MIXTURE, architectures=["Qwen3MoeForCausalLM"], num_experts=16),
    "glm4_moe_lite": dict(MLA, architectures=["Glm4MoeLiteForCausalLM"]),
    "glm_moe_dsa": dict(MLA | INDEXER, architectures=["GlmMoeDsaForCausalLM"]),
}
SERVE = """
--host 127.0.0.1 --skip-tokenizer-init --enforce-eager --enable-lora --max-lora-rank 16 --max-loras 2
--logprobs-mode processed_logprobs --max-model-len 512 --max-num-seqs 64 --max-num-batched-tokens 2048
--kv-cache-memory-bytes 300000000 --gpu-memory-utilization 0.02
"""
VARIABLES = dict(
    VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

MAKE = """
local cfg = q.config { folder = "", nvfp4 = true }
local quantize = require "qhost.model.quantize"
require("qhost.tokenizer").write_byte_level(cfg.folder)
if cfg.nvfp4 then return quantize.write(cfg.folder, 1, cfg.folder, {}) end
require "qhost.model.declare"(cfg.folder):export(1, {}, cfg.folder, quantize.SHARD_BYTES)
"""
# A large update on each kind of module alone. A server that ignored it would be nearer to the base.
PROBE = """
local cfg = q.config { model = "", targets = "" }
local model = q.load(cfg.model)
local policy = model:lora { rank = 8, targets = cfg.targets }
local prompts = { model.tokenizer:encode "One prompt,", model.tokenizer:encode "and a longer one." }
for _ = 1, 4 do
  policy:backward({ { tokens = prompts[2] } }, function(t) return -t.logp:mean() end)
  policy:step { lr = 0.02 }
end
local samples = {}
for _, group in ipairs(policy:sample(prompts, { n = 8, max_tokens = 16, ignore_eos = true })) do
  table.move(group, 1, #group, #samples + 1, samples)
end
for _, scorer in ipairs { policy, model } do
  local sum = 0
  for i, score in ipairs(scorer:score(samples)) do
    for at = #score.logp - 15, #score.logp do
      sum = sum + math.abs(score.logp[at] - samples[i].sample_logp[at])
    end
  end
  print(sum / (16 * #samples))
end
"""


class CheckError(Exception):
    pass


def run(command: list[str], log: Path, deadline: float) -> str:
    with log.open("w") as errors, child(command, stdout=subprocess.PIPE, stderr=errors) as process:
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
        except subprocess.TimeoutExpired:
            raise CheckError(f"out of time; {ending(log)}") from None
    if process.returncode:
        raise CheckError(f"status {process.returncode}; {ending(log)}")
    return output.decode()


def ending(log: Path) -> str:
    return f"{log} ends:\n    " + "\n    ".join(log.read_text(errors="replace").splitlines()[-20:])


@contextmanager
def serve(command: list[str], log: Path, deadline: float) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, variables = [*command, "--port", str(port)], os.environ | VARIABLES
    with log.open("w") as output, child(command, env=variables, stdout=output, stderr=output) as server:
        while not answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise CheckError(f"the server didn't start; {ending(log)}")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"


def answers(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as link:
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


def probed_modules(family: str) -> dict[str, str]:
    modules = {"attention": "attention", "mlp": "mlp"}
    if "kv_lora_rank" in CONFIGS[family]:  # decoding absorbs kv_b_proj, so its LoRA takes another path
        modules |= {"attention": "q_a_proj,kv_a_proj_with_mqa,q_b_proj,o_proj", "kv_b_proj": "kv_b_proj"}
    if "n_shared_experts" in CONFIGS[family]:
        modules["experts"] = "experts"
    return modules


def probe(command: list[str], log: Path, deadline: float) -> str:
    gap, from_base = map(float, run(command, log, deadline).split())
    text = f"gap {gap:.4f}, and {from_base:.4f} from the base"
    if not 3 * gap < from_base:
        raise CheckError(text)
    return text


def expect_refusal(command: list[str], log: Path, deadline: float) -> str:
    try:
        run(command, log, deadline)
    except CheckError:
        if "would misread" not in log.read_text(errors="replace"):
            raise
        return "refused, since vLLM would ignore it"
    raise CheckError("it wasn't refused")


def train(command: list[str], log: Path, deadline: float) -> str:
    out = log.with_suffix("")
    run([*command, f"out={out}"], log, deadline)
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    gaps = [step["rollout_gap"] for step in steps if "rollout_gap" in step]
    summary = json.loads((out / "summary.json").read_text())
    rewards = [summary[when]["reward_mean"] for when in ("before", "after")]
    return "gap {:.4f}, at most {:.4f}; reward {:.2f} -> {:.2f}".format(
        sum(gaps) / len(gaps), max(gaps), *rewards
    )


def check(name: str, given: argparse.Namespace, began: float) -> bool:
    family, _, weights = name.partition(":")
    folder, deadline = given.out / name.replace(":", "_"), began + given.seconds
    (model := folder / "model").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))
    routes = "moe" in family and given.routes
    server = [*shlex.split(given.vllm), "serve", str(model), *SERVE.split()]
    server += ["--enable-return-routed-experts"] * routes + given.flags

    def say(what: str, text: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {name}, {what}: {text}", flush=True)

    passed = True
    try:
        make = [given.qhost, "-e", MAKE, f"folder={model}", f"nvfp4={weights != 'bf16'}"]
        run(make, folder / "make.log", deadline)
        with serve(server, folder / "server.log", deadline) as url:
            say("server", "up")
            settings = [f"model={model}", f"rollout={url}"]
            grpo = [given.qhost, str(ROOT / "recipes/algorithms.lua"), *settings, "algorithm=grpo"]
            grpo += [f"steps={given.steps}", "importance=truncate"]
            grpo += ["rollout_max_gap=1"]  # seeded routers are near ties, which rounding flips
            checks = {"grpo": (train, grpo), "grpo_async": (train, [*grpo, "rollout_async=true"])}
            if routes:
                checks["grpo_routes"] = train, [*grpo, "rollout_routes=true"]
            for what, targets in probed_modules(family).items():
                command = [given.qhost, "-e", PROBE, *settings, f"targets={targets}", "rollout_max_gap=100"]
                is_ignored = what == "kv_b_proj" and "index_topk" in CONFIGS[family]
                checks[what] = expect_refusal if is_ignored else probe, command
            for what, (measure, command) in checks.items():
                try:
                    say(what, measure(command, folder / f"{what}.log", deadline))
                except CheckError as failure:
                    say(what, f"FAILED: {failure}")
                    passed = False
    except CheckError as failure:
        say("server", f"FAILED: {failure}")
        return False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=lambda path: Path(path).resolve(), help="a new folder")
    parser.add_argument("--qhost", default=os.environ.get("QHOST", "build/qhost"))
    parser.add_argument("--vllm", default="vllm")
    names = [family + weights for family in CONFIGS for weights in ("", ":bf16")]
    parser.add_argument("--models", nargs="+", choices=names, default=["glm_moe_dsa", "qwen3_moe"])
    parser.add_argument("--steps", type=int, default=8, help="of each GRPO run")
    parser.add_argument("--seconds", type=float, default=480, help="after which it gives up")
    parser.add_argument(
        "--routes", action=argparse.BooleanOptionalAction, default=True, help="replay them too"
    )
    parser.add_argument("flags", nargs="*", help="for vllm serve")
    given, began = parser.parse_intermixed_args(), time.monotonic()
    if given.out.exists():
        parser.error(f"{given.out} is there already")
    exit_with_parent()
    with ThreadPool(len(given.models)) as pool:  # its threads don't hold up an exit
        passed = pool.map(lambda name: check(name, given, began), given.models, chunksize=1)
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()

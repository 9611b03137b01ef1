"""The part `serving`: decoding a Qwen mixture with NVFP4 experts on one GPU, beside vLLM."""

import argparse
import json
import os
import sys
import tempfile
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from children import child
from table import Report, against, milliseconds
from turns import timed_on_empty_gpu
from workloads import config_folder, rehearse, report_timing

RANK = 32
PEERS = {"lora": ("vLLM, LoRA", RANK), "base": ("vLLM, no LoRA", 0)}
Steps = dict[str, dict[str, dict[str, float]]]  # by shape and routing, as vllm_peer.py writes them


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("serving").add_argument
    shapes = "1x1x512,1x16x512,8x16x512,8x16x8192,32x16x512"
    add("--decode", default=shapes, metavar="SHAPES", help="%(default)s")
    add("--engines", nargs="+", choices=PEERS, default=list(PEERS), help="vLLM's; by default each")


def time_peer(report: Report, folder: Path, shapes: str, name: str, rank: int) -> Steps:
    """As much as it measured. If the model's own formats fail, only the experts are quantized."""
    published = "quantization_config" in json.loads((folder / "config.json").read_text())
    for formats in ["published"] * published + ["experts"]:
        with tempfile.TemporaryDirectory() as work:
            command: list[Any] = [sys.executable, Path(__file__).with_name("vllm_peer.py")]
            with child([*command, folder, shapes, str(rank), formats, work]) as process:
                status = process.wait()
            if status:
                report.fail(f"{name} with the formats '{formats}' exited with {status}")
            if (results := Path(work, "steps.json")).exists():
                if formats == "experts":
                    report.note(f"{name} had NVFP4 routed experts, and all else in bf16.")
                steps: Steps = json.loads(results.read_text())
                return steps
    return {}


def compare(name: str, step: dict[str, float], ours: float) -> str:
    hit = f"{step['experts_hit']:.1f} experts" if "experts_hit" in step else "experts not counted"
    return against(f"{name} ({hit})", milliseconds(step["seconds"]), step["seconds"] / ours)


def run(report: Report, options: argparse.Namespace) -> None:
    model = os.environ.get("QWEN_CONFIG", "Qwen/Qwen3-30B-A3B")
    folder, chosen = config_folder(options.build, model), dict(PEERS[name] for name in options.engines)
    jobs = [(report, folder, options.decode, name, rank) for name, rank in chosen.items()]
    with ThreadPool(len(jobs)) as pool:
        peers = dict(zip(chosen, pool.starmap(time_peer, jobs), strict=True))
    settings = "quantize=nvfp4", f"rank={RANK}", "tokens=512", f"decode={options.decode}"
    with timed_on_empty_gpu():
        plan = rehearse(options.build, model, *settings)
    for timing in plan["rehearsal"]["timings"]:
        ratios = (
            compare(f"{name}, {routing}", step, timing["seconds"])
            for name, steps in peers.items()
            for routing, step in steps.get(timing["shape"], {}).items()
        )
        report_timing(report, timing, *ratios)
    report.note("qhost's routes are drawn evenly. vLLM is timed with its seeded routes, and with even ones.")

"""The part `serving`: decoding Qwen3-30B-A3B with NVFP4 experts on one GPU, beside vLLM."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from table import Report, against, milliseconds
from workloads import rehearse, report_timing

RANK = 32
SHAPES = "1x1x512,1x16x512,8x16x512,8x16x8192,32x16x512"
PEERS = {"vLLM, LoRA": RANK, "vLLM, no LoRA": 0}


def time_peers(report: Report, folder: str) -> dict[str, dict[str, float]]:
    """By peer and shape, the seconds of a step.

    The engines take minutes to start, so they start together, and are then timed in turn.
    """
    results = {}
    with ExitStack() as stack:
        engines = {}
        for name, rank in PEERS.items():
            command = [
                sys.executable,
                str(Path(__file__).with_name("vllm_peer.py")),
                folder,
                SHAPES,
                str(rank),
            ]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            engines[name] = stack.enter_context(process)
        for engine in engines.values():
            any(line == "ready\n" for line in engine.stdout or [])
        for name, engine in engines.items():
            with report.attempt(name):
                lines = engine.communicate("go\n")[0].splitlines()
                results[name] = json.loads(next(line for line in lines if line.startswith('{"1x')))
    return results


def run(report: Report, build: Path) -> None:
    model = os.environ.get("QWEN_CONFIG", "Qwen/Qwen3-30B-A3B")
    plan = rehearse(build, model, "quantize=nvfp4", f"rank={RANK}", "tokens=512", f"decode={SHAPES}")
    peers = time_peers(report, plan["folder"])
    for timing in plan["rehearsal"]["timings"]:
        theirs = {name: steps[timing["shape"]] for name, steps in peers.items()}
        ratios = (
            against(name, milliseconds(step), step / timing["seconds"]) for name, step in theirs.items()
        )
        report_timing(report, timing, *ratios)
    report.note(
        "qhost's routes are drawn evenly. vLLM's seeded routers choose for themselves and hit fewer experts, "
        "which favours it."
    )

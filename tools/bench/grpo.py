"""The part `grpo`: steps of recipes/gsm8k.lua, beside TRL's GRPOTrainer. GSM8K_TRAIN names the training file."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import trl_peer
from table import Report, against

MODEL = os.environ.get("GRANITE", "ibm-granite/granite-3.1-1b-a400m-instruct")
# TRL trains on every group. With this beside the answer, no group's rewards are equal, and so qhost does too.
NOISE = "return function() return math.random() end"
RECIPE = Path(__file__).parents[2] / "recipes/gsm8k.lua"


def run(report: Report, build: Path) -> None:
    data, job = os.environ["GSM8K_TRAIN"], trl_peer.Job()
    with tempfile.TemporaryDirectory() as out:
        Path(out, "noise.lua").write_text(NOISE)
        shape = [
            f"{name}={getattr(job, name)}"
            for name in ("rank", "groups", "group_size", "max_tokens", "minibatches")
        ]
        settings = [
            f"model={MODEL}",
            f"data={data}",
            f"reward=answer,{out}/noise.lua",
            f"out={out}/run",
            "held_out=1",
        ]
        subprocess.run(
            [build / "qhost", RECIPE, *settings, *shape, f"steps={1 + job.steps}"],
            check=True,
            stdout=sys.stderr,
        )
        ours = json.loads(Path(out, "run/metrics.jsonl").read_text().splitlines()[-1])
    print(
        f"qhost: {ours['seconds']:.2f} s, {ours['phase_seconds']}, {ours['tokens']} tokens", file=sys.stderr
    )
    theirs = trl_peer.timed_steps(MODEL, data, job)[-1]
    report.note(f"A step after one that warms up, with {trl_peer.versions()}.")
    report.note(
        f"TRL samples with transformers' generate. It drew {theirs['tokens']} tokens, and qhost {ours['tokens']}."
    )
    for work, own, peer in (
        (
            f"GRPO step, {job.groups} x {job.group_size} x {job.max_tokens}",
            ours["seconds"],
            theirs["seconds"],
        ),
        ("Its sampling", ours["phase_seconds"]["sampling"], theirs["sampling"]),
    ):
        report.row(work, f"{own:.2f} s", "", against("TRL", f"{peer:.1f} s", peer / own))

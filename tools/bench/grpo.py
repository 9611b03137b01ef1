"""The part `grpo`: steps of recipes/gsm8k.lua, beside TRL's GRPOTrainer. GSM8K_TRAIN names the training file."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import trl_peer
from table import Report, against

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECIPE = Path(__file__).parents[2] / "recipes/gsm8k.lua"


def run(report: Report, build: Path) -> None:
    data, job = os.environ["GSM8K_TRAIN"], trl_peer.Job()
    with tempfile.TemporaryDirectory() as out:
        settings = [f"data={data}", f"steps={job.steps}", f"out={out}"]
        subprocess.run([build / "qhost", "--device", "cuda", RECIPE, *settings], check=True)
        ours = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    theirs = trl_peer.timed_steps(MODEL, data, job)[-1]
    report.note(f"The last of {job.steps} steps, with {trl_peer.versions()}.")
    report.note(
        "TRL samples with transformers' generate, and also trains on the groups whose rewards are equal."
    )
    for work, own, peer in (
        (f"GRPO step, {job.groups} x {job.group_size}", ours["seconds"], theirs["seconds"]),
        ("Its sampling", ours["phase_seconds"]["sampling"], theirs["sampling"]),
    ):
        report.row(work, f"{own:.2f} s", "", against("TRL", f"{peer:.1f} s", peer / own))

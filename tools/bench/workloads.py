"""qhost's side of the whole-model rows: model.lua, and `qhost plan --rehearse`."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from table import Report, milliseconds

Results = dict[str, dict[str, Any]]


def run_qhost(report: Report, build: Path, device: str, *settings: str, **environment: str) -> Results:
    """By workload, such as "train 8x1024". Those that finished before a failure are kept."""
    command = [
        str(build / "qhost"),
        "--device",
        device,
        str(Path(__file__).with_name("model.lua")),
        *settings,
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    with report.attempt(f"qhost with {' '.join(settings)}"):
        process.check_returncode()
    return {result["name"]: result for result in map(json.loads, process.stdout.splitlines())}


def config_folder(build: Path, model: str) -> Path:
    command = [str(build / "qhost"), "--device", "cpu", "plan", model, "--json", "tokens=2"]
    return Path(json.loads(subprocess.check_output(command))["folder"])


def rehearse(build: Path, model: str, *arguments: str) -> dict[str, Any]:
    """The plan, with its rehearsal's timings. The mode is exact, and the routing even."""
    command = [str(build / "qhost"), "--device", "cuda", "plan", model, "--rehearse", "--json", "exact=true"]
    plan: dict[str, Any] = json.loads(subprocess.check_output([*command, *arguments]))
    return plan


def report_timing(report: Report, timing: dict[str, Any], *peers: str) -> None:
    seconds, floor = timing["seconds"], timing["floor_seconds"]
    report.row(
        f"{timing['kind']} {timing['shape']}, {timing['experts_hit']:.1f} experts",
        f"{milliseconds(seconds)}, {timing['tokens_per_s']:,.0f} tok/s",
        f"{floor / seconds:.0%} of floor's pace",
        *peers,
    )

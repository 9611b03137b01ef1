"""Runs model.lua, which is qhost's side of the whole-model rows."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from table import Report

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

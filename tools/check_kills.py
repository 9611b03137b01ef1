"""Kills runs with SIGKILL at random moments, and checks that each ends as an unbroken run does.

    python3 tools/check_kills.py --kills 50 --ranks 1 4
    python3 tools/check_kills.py --kills 5 --device cuda exact=true

A run that reaches its end is compared, and a new one takes the kills that are left.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
COMMON = ["steps=16", "save_every=2", "rank=4"]
RECIPES = {
    "sft": ["held_out=8"],
    "grpo_dapo": ["warm_steps=5", "warm_batch_size=16", "groups=2", "group_size=4"],
}
TIMINGS = {"seconds", "tokens_per_s", "phase_seconds", "memory_gib", "tokens_per_decode"}
MOMENTS = ["save", "step", "save", "start", "save", "save"]


def metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def outcome(folder: Path) -> dict[str, Any]:
    """What must not depend on the kills."""
    return {
        "adapter": (folder / "adapter/adapter_model.safetensors").read_bytes(),
        "metrics": [{name: step[name] for name in step.keys() - TIMINGS} for step in metrics(folder)],
        "samples": [path.read_text() for path in folder.glob("samples.jsonl")],
        "summary": (folder / "summary.json").read_text(),
        "leftovers": [*folder.rglob("*.part"), *folder.rglob("*partial"), *folder.rglob("*.damaged")],
    }


def stamp(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += path.read_text().split()
    return [pid, *(each for child in children for each in family(int(child)))]


@dataclass
class Job:
    command: list[str]
    scratch: Path
    start_seconds: float = 0
    step_seconds: float = 0

    def start(self, folder: Path) -> subprocess.Popen[bytes]:
        with (self.scratch / "log").open("w") as log:
            # Every process of the job holds the pipe, so its end is the end of them all.
            return subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3>&1 >&2', "sh", *self.command, f"out={folder}"],
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self.scratch)},
            )

    def require_success(self, process: subprocess.Popen[bytes]) -> None:
        process.communicate()
        if process.returncode != 0:
            sys.exit(f"a run ended with status {process.returncode}:\n{(self.scratch / 'log').read_text()}")

    def run_unbroken(self, folder: Path) -> None:
        began, process = time.monotonic(), self.start(folder)
        await_condition(process, lambda: any(folder.glob("checkpoints/0*")))
        self.start_seconds = time.monotonic() - began
        self.require_success(process)
        self.step_seconds = max(step["seconds"] for step in metrics(folder))

    def run_and_kill(self, folder: Path, moment: str, rng: random.Random) -> str | None:
        """Returns where the kill fell, or None if the run ended first."""
        draft, log = folder / "checkpoints/partial", folder / "metrics.jsonl"
        stale_draft, process = stamp(draft), self.start(folder)
        if moment == "start":
            time.sleep(rng.uniform(0, self.start_seconds))
        for _ in range(rng.randint(1, 5) if moment != "start" else 0):
            seen = stamp(log)
            await_condition(process, lambda seen=seen: stamp(log) != seen)  # type: ignore[misc]
        if moment == "step":
            time.sleep(rng.uniform(0, self.step_seconds))
        if moment == "save":
            written = rng.randint(3, 7)  # from 5 on, the tensors are being written in the background
            await_condition(process, lambda: count_files(draft) >= written)
        if process.poll() is None:
            with suppress(ProcessLookupError):
                anyone = moment != "start" and rng.random() < 0.5
                os.kill(rng.choice(family(process.pid)) if anyone else process.pid, signal.SIGKILL)
            process.communicate()
            if process.returncode == 0:
                return None
            return "during a save" if stamp(draft) not in (None, stale_draft) else "elsewhere"
        self.require_success(process)
        return None


def count_files(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return len(os.listdir(folder))
    return 0


def await_condition(process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def check(job: Job, kills: int, rng: random.Random) -> str:
    job.run_unbroken(job.scratch / "unbroken")
    wanted = outcome(job.scratch / "unbroken")
    steps = [step["step"] for step in wanted["metrics"]]
    if steps != list(range(1, len(steps) + 1)) or not any(step["grad_norm"] for step in wanted["metrics"]):
        sys.exit("the unbroken run skipped a step, or didn't train")
    fell: Counter[str] = Counter()
    runs = 0
    while fell.total() < kills or not fell["during a save"]:
        runs += 1
        folder = job.scratch / f"killed-{runs}"
        while fell.total() < kills or not fell["during a save"]:
            place = job.run_and_kill(folder, MOMENTS[fell.total() % len(MOMENTS)], rng)
            if not place:
                break
            fell[place] += 1
        else:
            job.require_success(job.start(folder))
        if different := [name for name, got in outcome(folder).items() if got != wanted[name]]:
            sys.exit(f"{folder} differs from the unbroken run in: {', '.join(different)}")
    return f"{fell.total()} kills, {fell['during a save']} during a save, in {runs} runs: all as unbroken"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--qhost", default=os.environ.get("QHOST", ROOT / "build/qhost"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kills", type=int, default=50, help="for each recipe and number of ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the runs")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for the recipes")
    given = parser.parse_args()
    rng = random.Random(given.seed)
    for ranks in given.ranks:
        for recipe in given.recipes:
            settings = {text.partition("=")[0]: text for text in [*COMMON, *RECIPES[recipe], *given.settings]}
            command = [str(given.qhost), "--device", given.device, "--ranks", str(ranks)]
            command += [str(ROOT / f"recipes/{recipe}.lua"), *settings.values()]
            with tempfile.TemporaryDirectory() as temporary:
                scratch = given.keep.resolve() / f"{recipe}-{ranks}" if given.keep else Path(temporary)
                scratch.mkdir(parents=True, exist_ok=not given.keep)
                print(
                    f"{recipe}, ranks={ranks}: {check(Job(command, scratch), given.kills, rng)}", flush=True
                )


if __name__ == "__main__":
    main()

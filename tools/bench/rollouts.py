"""Run the default recipe in one process and against `qhost serve` on loopback, and compare what it learns.

e.g.  tools/bench/rollouts.py --seeds 1 2 3 -- steps=150

`killed` starts with two servers, and kills one after a third of the steps.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

RECIPE = Path(__file__).resolve().parents[2] / "recipes/grpo_dapo.lua"
SERVERS = {"local": 0, "sync": 1, "async": 1, "killed": 2}


def train(qhost: str, mode: str, out: Path, settings: list[str]) -> None:
    with ExitStack() as stack:
        servers, urls = [], []
        for _ in range(SERVERS[mode]):
            command = [qhost, "serve", "builtin:glm-mini", "--port", "0"]
            servers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            stack.callback(servers[-1].terminate)
            urls.append(next(servers[-1].stdout or iter([""])).split()[-1])
        remote = [f"rollout={','.join(urls)}", f"rollout_async={mode == 'async'}"] if urls else []
        command = [qhost, str(RECIPE), f"out={out}", *remote, *settings]
        trainer = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        while mode == "killed" and trainer.poll() is None and servers[1].poll() is None:
            time.sleep(0.1)
            if (out / "metrics.jsonl").exists() and (out / "config.json").exists():
                steps = json.loads((out / "config.json").read_text())["steps"]
                if 3 * (out / "metrics.jsonl").read_text().count("\n") >= steps:
                    servers[1].kill()
        if trainer.wait():
            raise SystemExit(f"the {mode} run failed")


def describe(out: Path) -> str:
    summary = json.loads((out / "summary.json").read_text())
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = [summary[when][name] for name in ("reward_mean", "flag_rate") for when in ("before", "after")]
    staleness = sum(step.get("staleness", 0) for step in steps) / len(steps)
    gap = max(step.get("rollout_gap", 0) for step in steps)
    return "reward {:.1f} -> {:.1f}, flag rate {:.2f} -> {:.2f}".format(*figures) + (
        f", staleness {staleness:.2f}, gap {gap:g}, servers at the end {steps[-1].get('rollout_servers', 0)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--qhost", default="build/qhost")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--modes", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("settings", nargs="*", help="for the recipe")
    args = parser.parse_args()
    for seed in args.seeds:
        for mode in args.modes:
            with tempfile.TemporaryDirectory() as folder:
                train(args.qhost, mode, Path(folder), [f"seed={seed}", *args.settings])
                print(f"seed {seed} {mode:6} {describe(Path(folder))}", flush=True)


if __name__ == "__main__":
    main()

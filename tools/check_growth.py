"""Checks that memory is flat over a long run, and that ten times the work costs at most ten times as much.

    python3 tools/check_growth.py flat --steps 1000 [--device cuda] [key=value ...]
    python3 tools/check_growth.py scale

Times are CPU seconds, so `scale` is for the CPU.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECIPES = {"sft": [], "grpo_dapo": ["warm_steps=20", "groups=4", "group_size=8"]}
READINGS = 40
# From a run's first half to its second. Two are only shown: the workspace is as large as the largest batch so far
# needed, and Lua's heap, which `host` includes, holds the step's batch.
DRIFT = {
    "device": 1,
    "open_files": 1,
    "host": 1.05,
    "card": 1.05,
    "lua_heap": math.inf,
    "workspace": math.inf,
}
SLOPE = 12  # for ten times the work: caches are missed more often, and tables double

# Has the recipe's own run print its memory, in MiB, every so many steps.
PROBE = """
local q, json = require "qhost", require "qhost.json"
local open = q.run
function q.run(policy, cfg)
  local run, step = open(policy, cfg), 0
  local log = run.log
  function run.log(...)
    step = step + 1
    if step %% %d == 0 then
      local status = require("qhost.files").read "/proc/self/status"
      local reading = { host = status:match "VmRSS:%%s*(%%d+)" / 1024 }
      reading.workspace = policy.model._handle:describe().workspace_bytes / 2 ^ 20
      reading.device = policy.model:memory().held_gib * 1024 - reading.workspace
      reading.open_files = #require("qhost.files").list "/proc/self/fd"
      collectgarbage()
      reading.lua_heap = collectgarbage "count" / 1024
      if policy.model.device == "cuda" then
        local card = assert(io.popen "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits")
        reading.card = assert(card:read "*n", "nvidia-smi gave no number")
        card:close()
      end
      print(json.encode(reading))
    end
    return log(...)
  end
  return run
end
"""


def measure(command: list[str], scratch: Path) -> tuple[str, float, float]:
    """Runs a command in `scratch`. Returns its output, its CPU seconds and its peak MiB."""
    shutil.rmtree(scratch / "runs", ignore_errors=True)
    with (scratch / "output").open("w+") as output:
        process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        text = output.read()
    if status != 0:
        sys.exit(text)
    return text, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def check_flat(qhost: list[str], steps: int, settings: list[str], scratch: Path) -> bool:
    print(f"{'MiB':24}{'first half':>12}{'second half':>12}")
    flat = True
    for recipe, own in RECIPES.items():
        chosen = {text.partition("=")[0]: text for text in ["rank=8", f"steps={steps}", *own, *settings]}
        probe = PROBE % max(steps // READINGS, 1)
        text, _, _ = measure(
            [*qhost, "-e", probe, str(ROOT / f"recipes/{recipe}.lua"), *chosen.values()], scratch
        )
        readings = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        half = len(readings) // 2
        for name in readings[0]:
            pick = min if name == "lua_heap" else max
            first, second = (pick(each[name] for each in part) for part in (readings[:half], readings[half:]))
            grew = second > first * DRIFT[name]
            print(
                f"{recipe + ' ' + name:24}{first:12.2f}{second:12.2f}{'  GREW' if grew else ''}", flush=True
            )
            flat &= not grew
    return flat


def write_data(path: Path, records: int) -> None:
    lines = (
        json.dumps({"prompt": f"What is {n} + {n % 7}?", "completion": n + n % 7}) for n in range(records)
    )
    path.write_text("\n".join(lines))


def write_model(qhost: list[str], folder: Path, layers: int) -> None:
    """The built-in model's shape, with 64 experts in each of `layers`: about 600 tensors a layer."""
    code = f"""
    local files, json = require "qhost.files", require "qhost.json"
    local config = json.read(require("qhost.model").locate "builtin:glm-mini" .. "/unquantized_config.json")
    config.num_hidden_layers, config.first_k_dense_replace, config.n_routed_experts = {layers}, 0, 64
    config.indexer_types = nil
    files.make_folder "{folder.name}"
    require("qhost.tokenizer").write_byte_level "{folder.name}"
    json.write("shape.json", config)
    require("qhost.model.quantize").write("shape.json", 1, "{folder.name}")
    """
    measure([*qhost, "-e", code], folder.parent)


def check_scale(qhost: list[str], scratch: Path) -> bool:
    for times in 1, 10:
        write_data(scratch / f"data-{times}.jsonl", 5000 * times)
        write_model(qhost, scratch / f"model-{times}", 6 * times)
    write_data(scratch / "few.jsonl", 20)
    cases: dict[str, Callable[[int], list[str]]] = {
        "5,000 records": lambda n: ["sft", f"data=data-{n}.jsonl", "steps=10"],
        "SFT batch of 64": lambda n: ["sft", f"batch_size={64 * n}", "steps=20"],
        "8 groups of 16": lambda n: ["grpo_dapo", f"groups={8 * n}", "warm_steps=0", "steps=8"],
        "3,600 tensors": lambda n: ["sft", f"model=model-{n}", "data=few.jsonl", "steps=2"],
    }
    print(f"{'':18}{'CPU s':>8}{'at 10x':>8}{'ratio':>7}{'MiB':>8}{'at 10x':>8}{'ratio':>7}")
    linear = True
    for name, arguments in cases.items():
        costs = []
        for times in 1, 10:
            recipe, *settings = arguments(times)
            costs.append(
                measure([*qhost, str(ROOT / f"recipes/{recipe}.lua"), "rank=4", *settings], scratch)[1:]
            )
        pairs = list(zip(*costs, strict=True))
        print(
            f"{name:18}" + "".join(f"{one:8.1f}{ten:8.1f}{ten / one:7.1f}" for one, ten in pairs), flush=True
        )
        linear &= all(ten <= SLOPE * one for one, ten in pairs)
    return linear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["flat", "scale"])
    parser.add_argument("--qhost", type=Path, default=os.environ.get("QHOST", ROOT / "build/qhost"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for the recipes of `flat`")
    given = parser.parse_intermixed_args()
    qhost = [str(given.qhost.resolve()), "--device", given.device]
    with tempfile.TemporaryDirectory() as scratch:
        if given.check == "flat":
            passed = check_flat(qhost, given.steps, given.settings, Path(scratch))
        else:
            passed = check_scale(qhost, Path(scratch))
    sys.exit(0 if passed else "something grew too fast")


if __name__ == "__main__":
    main()

"""The part `grpo`: steps of recipes/gsm8k.lua, beside TRL's GRPOTrainer.

Each trainer runs in a process of its own, under a time limit, and appends a line of JSON to a file
after each step. qhost goes first, and TRL then gets the questions that it drew, in their order.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from children import child
from table import Report, against
from turns import timed

HERE = Path(__file__).parent
SAMPLERS = {
    "generate": "transformers' generate, over grouped_mm",
    "vllm": "vLLM on the same GPU (colocate)",
}
# qhost's recipe and trl_peer.py both take these. So low a rate keeps the completions' lengths alike.
SHARED = {
    "system": "Solve the problem step by step, and give the final answer in \\boxed{}.",
    "lr": 1e-6,
    "adam_beta2": 0.95,
    "clip_high": 0.28,
}
SIZES = {"rank": 16, "groups": 64, "group_size": 8, "max_tokens": 128, "minibatches": 4}

# TRL trains on every group. With noise beside the answer no group's rewards are equal, and so qhost does too.
# The term also lists each sample's question.
NOISE = """
local json = require "qhost.json"
local drawn = assert(io.open(%s, "w"))
drawn:setvbuf "line"
return function(_, question)
  drawn:write(json.encode { question = question.record.question, answer = question.answer, tokens = #question.tokens }, "\\n")
  return math.random()
end
"""


@dataclass
class Step:
    seconds: float
    sampling: float
    tokens: int


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("grpo").add_argument
    add("--data", type=Path, metavar="FILE", help="GSM8K's training set; required")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="%(default)s")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS), help="TRL's; by default each")
    add("--checkpointing", action="store_true", help="TRL recomputes activations, which is slower")
    for name, default, meaning in (
        *((name, default, "as in the recipe") for name, default in SIZES.items()),
        ("steps", 3, "timed, after one that warms up"),
        ("micro_batch", 32, "TRL's sequences in a pass"),
        ("limit", 900, "seconds for each trainer, with its start and its wait"),
    ):
        add(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning}: {default}")


def option_fault(options: argparse.Namespace) -> str | None:
    if not (options.data and options.data.is_file()):
        return "grpo needs --data, a file of GSM8K's training set"
    if small := [name for name in (*SIZES, "steps", "micro_batch", "limit") if getattr(options, name) < 1]:
        return f"--{small[0]} must be at least 1"
    if options.group_size < 2:
        return "TRL needs a --group_size of at least 2"
    if options.groups * options.group_size % (options.minibatches * options.micro_batch):
        return "TRL needs --groups times --group_size to be a multiple of --minibatches times --micro_batch"
    return None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The last may be half written, and is then left out."""
    return [json.loads(line) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]


def follow(report: Report, name: str, command: list[Any], metrics: Path, limit: int) -> list[Step]:
    """Prints each step as it ends. Returns those after the first, even if the trainer fails or is too slow."""
    steps: list[Step] = []
    start = time.monotonic()
    with child(command) as process:
        while True:
            status = process.poll()
            for line in read_lines(metrics)[len(steps) :]:
                steps.append(Step(line["seconds"], line["phase_seconds"]["sampling"], line["tokens"]))
                print(
                    f"{name}, step {len(steps)}: {steps[-1].seconds:.2f} s, {steps[-1].sampling:.2f} s of it "
                    f"sampling {steps[-1].tokens} tokens ({time.monotonic() - start:.0f} s since its start)",
                    flush=True,
                )
            if status is not None or time.monotonic() - start > limit:
                break
            time.sleep(0.1)
    if status != 0:
        ending = f"was stopped at --limit {limit}" if status is None else f"exited with {status}"
        report.fail(f"{name} {ending}, after {len(steps)} steps")
    return steps[1:]


def medians(steps: list[Step]) -> Step:
    return Step(
        statistics.median(step.seconds for step in steps),
        statistics.median(step.sampling for step in steps),
        statistics.median_low(step.tokens for step in steps),
    )


def time_qhost(report: Report, folder: Path, job: dict[str, Any], options: argparse.Namespace) -> list[Step]:
    (folder / "noise.lua").write_text(NOISE % json.dumps(str(folder / "drawn.jsonl"), ensure_ascii=False))
    own = {"data": options.data, "reward": f"answer,{folder}/noise.lua", "out": folder / "run"}
    settings = job | own | {"lr_scale": 1, "held_out": 1, "eval_every": 0, "eval_samples": 0}
    command = [options.build / "qhost", "--device", options.device, HERE.parents[1] / "recipes/gsm8k.lua"]
    command += [f"{name}={value}" for name, value in settings.items()]
    with timed():
        return follow(report, "qhost", command, folder / "run/metrics.jsonl", options.limit)


def run(report: Report, options: argparse.Namespace) -> None:
    job = SHARED | {name: getattr(options, name) for name in ("model", *SIZES)} | {"steps": 1 + options.steps}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (steps := time_qhost(report, folder, job, options)):
            return
        ours, job["steps"] = medians(steps), 1 + len(steps)
        # The first line is the held-out question's.
        job["questions"] = read_lines(folder / "drawn.jsonl")[1 :: options.group_size]
        job |= {name: getattr(options, name) for name in ("device", "micro_batch", "checkpointing")}
        (folder / "job.json").write_text(json.dumps(job))
        report.note(
            f"Medians, after a step that warms up. qhost's {len(steps)} drew {ours.tokens} tokens a step."
        )

        def compare(sampler: str) -> None:
            peer, metrics = f"TRL with {sampler}", folder / f"{sampler}.jsonl"
            command = [sys.executable, HERE / "trl_peer.py", folder / "job.json", sampler, metrics]
            if not (steps := follow(report, peer, command, metrics, options.limit)):
                return
            theirs = medians(steps)
            for work, own, other in (
                (
                    f"GRPO step, {options.groups} x {options.group_size} x {options.max_tokens}",
                    ours.seconds,
                    theirs.seconds,
                ),
                ("Its sampling", ours.sampling, theirs.sampling),
            ):
                report.row(work, f"{own:.2f} s", "", against(peer, f"{other:.2f} s", other / own))
            report.note(
                f"TRL in bf16, sampling with {SAMPLERS[sampler]}: {len(steps)} steps of {theirs.tokens} tokens, "
                f"with {read_lines(metrics)[0]['versions']}."
            )

        with ThreadPool(len(SAMPLERS)) as pool:
            pool.map(compare, dict.fromkeys(options.samplers), chunksize=1)

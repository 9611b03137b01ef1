"""The part `hybrid`: training Qwen3.6-35B-A3B on one GPU, beside transformers with flash-linear-attention."""

import argparse
import math
import os

from table import Report, against, pace
from turns import starting, timed_on_empty_gpu
from workloads import config_folder, rehearse, report_timing

RANK = 32


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hybrid").add_argument
    add("--train", default="1x8192,8x1024", metavar="SHAPES", help="%(default)s")


def run(report: Report, options: argparse.Namespace) -> None:
    from fla_peer import VARIANTS, Hybrid, versions

    model = os.environ.get("HYBRID_CONFIG", "nvidia/Qwen3.6-35B-A3B-NVFP4")
    folder = config_folder(options.build, model)
    shapes = {name: [int(size) for size in name.split("x")] for name in options.train.split(",")}
    working = []
    with starting():
        for variant in VARIANTS:
            with report.attempt(f"starting {variant}"):
                Hybrid(folder, RANK, variant, small=True).warm_up(list(shapes.values()))
                working.append(variant)
        Hybrid.free()

    theirs: dict[str, dict[str, float]] = {name: {} for name in shapes}

    def time_peer(variant: str) -> None:
        peer = Hybrid(folder, RANK, variant)
        peer.fit(*max(shapes.values(), key=math.prod))
        for name, shape in shapes.items():
            theirs[name][variant] = peer.step_seconds(*shape)
            print(f"{variant}, {name}: {theirs[name][variant]:.3f} s. {peer}", flush=True)
        report.note(f"{variant}: {peer}")

    with timed_on_empty_gpu():
        for variant in working:
            with report.attempt(variant):
                time_peer(variant)
            Hybrid.free()
        plan = rehearse(options.build, model, f"rank={RANK}", "tokens=512", f"train={options.train}")

    for timing in plan["rehearsal"]["timings"]:
        sequences, length = shapes[timing["shape"]]
        ratios = (
            against(variant, pace(seconds, sequences * length), seconds / timing["seconds"])
            for variant, seconds in theirs[timing["shape"]].items()
        )
        report_timing(report, timing, *ratios)
    report.note(f"The peer's weights are bf16, and its routers choose for themselves. It had {versions()}.")

"""Runs qhost and its peers side by side, and prints a table of ratios.

    products  the expert products, beside bf16 torch._grouped_mm and Humming's NVFP4 kernel (GPU)
    model     training and decoding five layers of GLM-5.2, beside transformers in bf16 (GPU)
    rank      one rank's share of all 78 layers of GLM-5.2, beside its floor (an H200)
    serving   decoding Qwen3-30B-A3B, beside vLLM with and without the same LoRA (GPU)
    hybrid    training Qwen3.6-35B-A3B, beside transformers with flash-linear-attention (an H200; needs fla-core)
    grpo      steps of recipes/gsm8k.lua, beside TRL's GRPOTrainer (GPU; needs trl and --data, and vllm for its fastest)
    cpu       training and sampling SmolLM2-135M on 2 threads, beside PyTorch in fp32 with PEFT

It needs torch, transformers and peft. Humming is the PyPI package humming-kernels, and is optional.
`serving` needs vllm. It, `rank` and `hybrid` read only a config.json, from the hub unless QWEN_CONFIG, GLM_CONFIG and
HYBRID_CONFIG name folders. QWEN_CONFIG may be Qwen3.6's too.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import grpo
import hybrid
import serving
from children import exit_with_parent
from table import HEADING, Report

PARTS = ["products", "model", "rank", "serving", "hybrid", "grpo", "cpu"]
WITH_OPTIONS = {"serving": serving, "hybrid": hybrid, "grpo": grpo}


def run_part(name: str, options: argparse.Namespace) -> None:
    exit_with_parent()
    os.environ["BENCH_START_BY"] = str(time.time() + options.start_limit)
    report = Report()
    with report.attempt(f"the part '{name}'"):
        importlib.import_module(name).run(report, options if name in WITH_OPTIONS else options.build)
    report.finish()


def succeeds_alone(name: str, options: argparse.Namespace) -> bool:
    """A process of its own returns the card's memory, and keeps a crash from the other parts."""
    print(f"\n### {name}\n\n{HEADING}", flush=True)
    process = multiprocessing.get_context("fork").Process(target=run_part, args=(name, options))
    process.start()
    process.join()
    return process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        "tools/bench", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build", metavar="DIR")
    parser.add_argument(
        "--start_limit", type=int, default=600, metavar="N", help="seconds for a part's peers: %(default)s"
    )
    for part in WITH_OPTIONS.values():
        part.add_options(parser)
    options = parser.parse_args()
    options.build = options.build.resolve()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'; choose from {', '.join(PARTS)}")
    if not (options.build / "qhost").is_file():
        parser.error(f"{options.build} holds no qhost; build it, or give --build")
    if "grpo" in (options.parts or PARTS) and (fault := grpo.option_fault(options)):
        parser.error(fault)
    with tempfile.NamedTemporaryFile() as lock:
        os.environ.setdefault("BENCH_LOCK", lock.name)
        failed = [name for name in options.parts or PARTS if not succeeds_alone(name, options)]
    if failed:
        sys.exit(f"\nIncomplete: {', '.join(failed)}")


if __name__ == "__main__":
    main()

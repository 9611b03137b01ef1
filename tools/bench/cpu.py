"""The part `cpu`: a small dense model on two threads, beside PyTorch in fp32 with PEFT."""

import os
from pathlib import Path

import peft
import torch
import transformers
from table import Report, against, pace
from transformers_peer import sampling_seconds, training_seconds
from workloads import run_qhost

MODEL, RANK, THREADS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2
SEQUENCES, LENGTH = 4, 256
PROMPTS, PROMPT, NEW = 16, 64, 32  # all different, so qhost gains nothing from sharing them
RUNS = 3


def run(report: Report, build: Path) -> None:
    report.note(
        f"{MODEL} with rank {RANK} on every MLP and {THREADS} threads, at a load of {os.getloadavg()[0]:.1f}."
    )
    report.note(
        f"torch {torch.__version__}, transformers {transformers.__version__}, peft {peft.__version__}."
    )
    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["gate_proj", "up_proj", "down_proj"])
    model = peft.get_peft_model(base, lora)
    training = training_seconds(model, SEQUENCES, LENGTH, RUNS)
    sampling, decoding = sampling_seconds(model, PROMPTS, 1, PROMPT, NEW, RUNS)

    def add(work: str, tokens: int, ours: float, theirs: float) -> None:
        report.row(work, pace(ours, tokens), "", against("PyTorch", pace(theirs, tokens), theirs / ours))

    train, decode = f"{SEQUENCES}x{LENGTH}", f"{PROMPTS}x1x{PROMPT}x{NEW}"
    settings = f"model={MODEL}", f"rank={RANK}", f"runs={RUNS}", f"train={train}", f"decode={decode}"
    for weights, quantize in (("bf16", []), ("NVFP4", ["quantize=nvfp4"])):
        ours = run_qhost(report, build, "cpu", *settings, *quantize, OMP_NUM_THREADS=str(THREADS))
        if result := ours.get(f"train {train}"):
            add(
                f"SFT step, {SEQUENCES} x {LENGTH}, {weights}",
                SEQUENCES * LENGTH,
                result["seconds"],
                training,
            )
        if result := ours.get(f"decode {decode}"):
            add(
                f"Sampling {PROMPTS}, {PROMPT} + {NEW}, {weights}",
                PROMPTS * NEW,
                result["whole_seconds"],
                sampling,
            )
            add(f"Its decoding step, {weights}", PROMPTS, result["seconds"], decoding)

"""The part `model`: training and decoding builtin:glm-5.2-5layer, beside transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from costs import Glm
from table import Report, against, pace
from timing import Card, Cost
from workloads import run_qhost

RANK = 64
SEQUENCES, LENGTH = 8, 1024
SHORT, LONG = 4096, 32768
PROMPTS, SAMPLES, PROMPT, NEW = 4, 16, 512, 256


@dataclass
class Peer:
    """Seconds for a step, or 0 where that failed."""

    training: float = 0
    decoding: float = 0


def time_peer(report: Report) -> Peer:
    peer = Peer()
    with report.attempt("transformers"):
        import transformers
        from transformers_peer import five_layer_glm, sampling_seconds, training_seconds

        torch.manual_seed(0)
        with torch.device("cuda"):
            model = five_layer_glm(RANK)
        with report.attempt("training with transformers"):
            peer.training = training_seconds(model, SEQUENCES, LENGTH, runs=5)
            peak = torch.cuda.max_memory_allocated() / 2**30
            report.note(f"transformers {transformers.__version__} trained with {peak:.1f} GiB of tensors.")
        model.zero_grad()
        torch.cuda.empty_cache()
        torch.backends.cuda.enable_cudnn_sdp(
            False
        )  # cuDNN plans anew for every length, which swamps decoding
        _, peer.decoding = sampling_seconds(model, 1, SAMPLES, PROMPT, NEW, runs=1)
    return peer


@dataclass
class Rows:
    report: Report
    card: Card

    def add(
        self, work: str, result: dict[str, Any], tokens: int, cost: Cost, peer: str, theirs: tuple[float, int]
    ) -> None:
        """`theirs` is the peer's seconds and tokens."""
        seconds, peers = result["seconds"], []
        if theirs[0]:
            peers.append(against(peer, pace(*theirs), tokens / seconds * theirs[0] / theirs[1]))
        self.report.row(work, pace(seconds, tokens), self.card.share(cost, seconds), *peers)


def shape_of(result: dict[str, Any]) -> Glm:
    return Glm(Path(result["folder"]) / "config.json", RANK)


def run(report: Report, build: Path) -> None:
    # qhost goes first, while the card is empty. Its memory only grows, so the step that reports it leads.
    group = f"{SAMPLES}x{PROMPT}x{NEW}"
    common = f"rank={RANK}", "runs=3"
    shapes = f"train={SEQUENCES}x{LENGTH}", f"groups={PROMPTS}x{group}", f"decode=1x{group},{PROMPTS}x{group}"
    ours = run_qhost(report, build, "cuda", *common, *shapes)
    ours |= run_qhost(report, build, "cuda", *common, f"train=1x{SHORT},1x{LONG}")
    rows = Rows(report, Card())
    report.note(str(rows.card))
    torch.cuda.empty_cache()
    peer = time_peer(report)
    baseline = peer.training, SEQUENCES * LENGTH

    if result := ours.get(f"train {SEQUENCES}x{LENGTH}"):
        cost = Cost(SEQUENCES * shape_of(result).training(range(LENGTH)).flop)
        rows.add(
            f"Training step, {SEQUENCES} x {LENGTH:,}",
            result,
            SEQUENCES * LENGTH,
            cost,
            "transformers",
            baseline,
        )
        report.note(f"After {SEQUENCES} x {LENGTH:,}, qhost held {result['card_gib']:.1f} GiB by nvidia-smi.")
        report.note("Training's share counts no recomputation, MLA as if expanded, and a shared prompt once.")
    if result := ours.get(f"groups {PROMPTS}x{group}"):
        glm = shape_of(result)
        prompt, completion = (
            glm.training(range(PROMPT), scored=False),
            glm.training(range(PROMPT, PROMPT + NEW)),
        )
        cost, tokens = (
            Cost(PROMPTS * (prompt.flop + SAMPLES * completion.flop)),
            PROMPTS * SAMPLES * (PROMPT + NEW),
        )
        work = f"Training, {PROMPTS} groups of {SAMPLES}, {PROMPT} + {NEW}"
        rows.add(work, result, tokens, cost, "transformers, as above", baseline)
    for length in (SHORT, LONG):
        if result := ours.get(f"train 1x{length}"):
            short = ours[f"train 1x{SHORT}"]["seconds"] if length == LONG else 0
            cost = shape_of(result).training(range(length))
            rows.add(
                f"Training step, 1 x {length:,}", result, length, cost, f"qhost at {SHORT:,}", (short, SHORT)
            )
    for prompts in (1, PROMPTS):
        if result := ours.get(f"decode {prompts}x{group}"):
            theirs = peer.decoding if prompts == 1 else 0, SAMPLES
            cost = decoding_cost(report, shape_of(result), prompts)
            rows.add(
                f"Decoding step, {prompts * SAMPLES} sequences",
                result,
                prompts * SAMPLES,
                cost,
                "transformers",
                theirs,
            )


def decoding_cost(report: Report, glm: Glm, prompts: int) -> Cost:
    sequences = prompts * SAMPLES
    hit, cached = glm.experts_hit(sequences), prompts * PROMPT + sequences * NEW / 2
    cost, fewest = glm.decoding(hit, cached), glm.decoding(glm.experts_hit(1), cached)
    report.note(
        f"Decoding {sequences} must read {cost.bytes_moved / 1e9:.2f} GB a step if it hits {hit:.0f} experts a layer. "
        "That number is not measured: it is what even, independent routing would give. "
        f"If all sequences picked the same experts, it would be {fewest.bytes_moved / 1e9:.2f} GB."
    )
    return cost

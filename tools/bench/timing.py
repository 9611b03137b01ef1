"""Timing PyTorch, and the card's limits."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Call = Callable[[], object]


@dataclass
class Cost:
    """The least that some work takes."""

    flop: float = 0
    bytes_moved: float = 0


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def mean_seconds(call: Call, repeats: int = 1, wait: Call = wait) -> float:
    """Calls are queued back to back, so each launch hides behind the kernel before it."""
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def median_seconds(call: Call, runs: int = 5, repeats: int = 1) -> float:
    """After two runs that warm up."""
    return statistics.median([mean_seconds(call, repeats) for _ in range(2 + runs)][2:])


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class Card:
    def __init__(self) -> None:
        side = 8192
        a, b = normal(side, side), normal(side, side)
        self.flop_per_s = 2 * side**3 / median_seconds(lambda: a @ b, repeats=10)
        source = normal(1 << 30)
        copy = torch.empty_like(source)
        self.bytes_per_s = 2 * source.nbytes / median_seconds(lambda: copy.copy_(source), repeats=4)

    def __str__(self) -> str:
        return (
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The limits: a dense bf16 product ran at "
            f"{self.flop_per_s / 1e12:.0f} TFLOP/s, and a copy read and wrote {self.bytes_per_s / 1e12:.2f} TB/s."
        )

    def share(self, cost: Cost, seconds: float) -> str:
        """Of whichever limit binds."""
        least, limit = max(
            (cost.flop / self.flop_per_s, "bf16"), (cost.bytes_moved / self.bytes_per_s, "copy")
        )
        return f"{least / seconds:.0%} of {limit} rate"

"""The part `products`: qhost's expert products at GLM-5.2's shapes, beside torch._grouped_mm and Humming.

All sides get the same random data and the same uneven routing, and their outputs are compared before they
are timed. To compare builds while tuning a kernel, run this file itself:

    python tools/bench/products.py build/libbench_products.so [ANOTHER_BUILD.so ...]
"""

import argparse
import ctypes
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import timing
import torch
from table import HEADING, Report, against, milliseconds
from timing import Call, Card, Cost, mean_seconds, normal

if TYPE_CHECKING:
    from humming_peer import Humming

EXPERTS, TOP_K, RANK = 256, 8, 64
SHAPES = {"gate": (2048, 6144), "down": (6144, 2048)}
TOKENS = [16, 64, 512, 2048, 8192, 16384]
TENSOR_SCALE = 2.0**-9  # a power of two, so that PyTorch's bf16 weights are exact too
TRAINING_TOKENS = 2048  # from here up, the backward pass is timed as well
DTYPE_BF16, DTYPE_NVFP4 = 1, 2
TOLERANCE = 5e-3
HUMMING_TOLERANCE = 1e-2  # its Stream-K adds partial sums in bf16


class Weight(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("count", ctypes.c_int),
        ("rows", ctypes.c_int),
        ("cols", ctypes.c_int),
        ("tensor_scales", ctypes.c_void_p),
    ]


@dataclass
class Stack:
    """One matrix for each expert, as each side holds it."""

    expanded: torch.Tensor
    weight: Weight
    matrix_bytes: int
    storage: tuple[torch.Tensor, ...] = ()
    humming: "Humming | None" = None


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


class Build:
    """One build of products.c. It has its own stream, so `wait` must separate its work from PyTorch's."""

    def __init__(self, path: Path) -> None:
        self.name, self.library = path.stem, ctypes.CDLL(str(path.resolve()))
        self.library.bench_open.restype = self.library.bench_wait.restype = ctypes.c_char_p
        self.library.bench_nvfp4_bytes.restype = ctypes.c_size_t
        if why := self.library.bench_open():
            raise RuntimeError(why.decode())

    def wait(self) -> None:
        if failure := self.library.bench_wait():
            raise RuntimeError(failure.decode())
        torch.cuda.synchronize()


def bf16_stack(rows: int, cols: int) -> Stack:
    values = normal(EXPERTS, rows, cols)
    return Stack(values, Weight(address(values), DTYPE_BF16, EXPERTS, rows, cols), values[0].nbytes)


def nvfp4_stack(
    build: Build, rows: int, cols: int
) -> tuple[Stack, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """With the codes, scales and tensor scales that a checkpoint would hold."""
    empty_bytes = partial(torch.empty, device="cuda", dtype=torch.uint8)
    packed = empty_bytes(EXPERTS, build.library.bench_nvfp4_bytes(rows, cols))
    tensor_scales = torch.full((EXPERTS,), TENSOR_SCALE, device="cuda")
    weight = Weight(address(packed), DTYPE_NVFP4, EXPERTS, rows, cols, address(tensor_scales))
    all_codes, all_scales = empty_bytes(EXPERTS, rows, cols // 2), empty_bytes(EXPERTS, rows, cols // 16)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    code_values = torch.cat([magnitudes, -magnitudes]) * TENSOR_SCALE
    expanded = normal(EXPERTS, rows, cols)
    for index, (matrix, codes, scales) in enumerate(zip(expanded, all_codes, all_scales, strict=True)):
        build.wait()
        pointers = map(address, (codes, scales, matrix))
        build.library.bench_quantize(ctypes.byref(weight), index, *pointers, ctypes.c_float(TENSOR_SCALE))
        build.wait()
        blocks = code_values[torch.stack([codes & 15, codes >> 4], -1).int()].view(rows, -1, 16)
        matrix.copy_((blocks * scales.view(torch.float8_e4m3fn).float()[..., None]).view(rows, cols))
    stack = Stack(expanded, weight, codes.nbytes + scales.nbytes, (packed, tensor_scales))
    return stack, (all_codes, all_scales, tensor_scales)


def route(tokens: int) -> torch.Tensor:
    """Where each expert's rows start. Some experts are several times as popular as others."""
    scores = torch.randn(tokens, EXPERTS, device="cuda") + 0.2 * torch.randn(EXPERTS, device="cuda")
    counts = scores.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


@dataclass
class Side:
    name: str
    call: Call
    wait: Call = timing.wait

    def check(self, out: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> None:
        out.zero_()
        self.wait()
        self.call()
        self.wait()
        error = float((out - wanted).norm() / wanted.norm())
        if not error < tolerance:
            raise ValueError(f"{self.name}: the output differs from PyTorch's by {error:.1e}")


def take_turns(sides: list[Side]) -> list[float]:
    """Each side's median seconds. Short turns give them all the same clock and heat."""
    repeats = [max(4, round(0.01 / mean_seconds(side.call, 1, side.wait))) for side in sides]
    rounds = [
        [mean_seconds(side.call, count, side.wait) for side, count in zip(sides, repeats, strict=True)]
        for _ in range(5)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@dataclass
class Race:
    report: Report
    card: Card
    builds: list[Build]
    label: str
    starts: torch.Tensor

    def run(
        self,
        name: str,
        cost: Cost,
        peer: Callable[[], torch.Tensor],
        ours: Callable[[Build], object],
        out: torch.Tensor,
        humming: Callable[[torch.Tensor], list[Side]] = lambda _: [],
    ) -> None:
        """`humming` takes the right output, and gives those of Humming's modes that match it."""
        work = f"{self.label}, {name}"
        with self.report.attempt(work):
            wanted = peer()
            builds = [Side(build.name, partial(ours, build), build.wait) for build in self.builds]
            for side in builds:
                side.check(out, wanted, TOLERANCE)
            modes = humming(wanted)
            bf16, *times = take_turns([Side("bf16", peer), *builds, *modes])
            peers = [(bf16, "bf16")]
            peers += sorted(zip(times[len(builds) :], (side.name for side in modes), strict=True))[:1]
            for seconds in times[: len(builds)]:
                ratios = (against(who, milliseconds(theirs), theirs / seconds) for theirs, who in peers)
                self.report.row(work, milliseconds(seconds), self.card.share(cost, seconds), *ratios)

    def cost(self, stack: Stack, factor: Stack | None = None) -> Cost:
        rows, hit = int(self.starts[-1]), int(self.starts.diff().count_nonzero())
        stacks = [stack, factor] if factor else [stack]
        activations = 2 * rows * (stack.weight.rows + stack.weight.cols)
        flop = sum(2 * rows * each.weight.rows * each.weight.cols for each in stacks)
        return Cost(flop, activations + sum(hit * each.matrix_bytes for each in stacks))

    def product(self, name: str, stack: Stack, transposed: bool, factor: Stack | None = None) -> None:
        """With a LoRA's outer `factor`, adds its term."""
        rows, ends = int(self.starts[-1]), self.starts[1:]
        right = stack.expanded if transposed else stack.expanded.mT
        x, out = normal(rows, right.shape[1]), normal(rows, right.shape[2])
        low = normal(rows, RANK) if factor else None

        def peer() -> torch.Tensor:
            y = torch._grouped_mm(x, right, offs=ends)
            if factor and low is not None:
                y += torch._grouped_mm(low, factor.expanded if transposed else factor.expanded.mT, offs=ends)
            return y

        def humming(wanted: torch.Tensor) -> list[Side]:
            if not stack.humming or transposed or factor:
                return []
            sides = []
            for mode in stack.humming.kernels:
                with self.report.attempt(f"Humming {mode} at {self.label}"):
                    side = Side(
                        f"Humming {mode.split('_')[0]}", stack.humming.product(mode, out, x, self.starts)
                    )
                    side.check(out, wanted, HUMMING_TOLERANCE)
                    sides.append(side)
            return sides

        first = address(out), address(x), ctypes.byref(stack.weight)
        second = address(low), ctypes.byref(factor.weight) if factor else None
        arguments = *first, *second, address(self.starts), rows, ctypes.c_bool(transposed)
        self.run(
            name,
            self.cost(stack, factor),
            peer,
            lambda build: build.library.bench_product(*arguments),
            out,
            humming,
        )

    def gradient(self, name: str, stack: Stack) -> None:
        """qhost adds to an fp32 gradient, while PyTorch only writes a bf16 one."""
        rows, ends = int(self.starts[-1]), self.starts[1:]
        d_out, x = normal(rows, stack.weight.rows), normal(rows, stack.weight.cols)
        out = stack.expanded.float()
        arguments = address(out), ctypes.byref(stack.weight), *map(address, (d_out, x, self.starts)), rows
        peer = partial(torch._grouped_mm, d_out.T, x, offs=ends)
        self.run(name, self.cost(stack), peer, lambda build: build.library.bench_gradient(*arguments), out)

    def all_products(self, base: Stack, lora: tuple[Stack, Stack] | None, training: bool) -> None:
        self.product("x W^T", base, False)
        if training:
            self.product("dy W", base, True)
        if not lora:
            return
        a, b = lora
        self.product("x A^T", a, False)
        self.product("x W^T + LoRA", base, False, b)
        if training:
            self.product("dy B", b, True)
            self.product("dy W + LoRA", base, True, a)
            self.gradient("dA", a)
            self.gradient("dB", b)


def experts(report: Report, build: Build, rows: int, cols: int, token_counts: list[int]) -> Stack:
    stack, checkpoint = nvfp4_stack(build, rows, cols)
    if not importlib.util.find_spec("humming"):
        report.note("SKIPPED: Humming, since the package humming-kernels isn't installed.")
        return stack
    with report.attempt("preparing Humming"):
        from humming_peer import VERSION, Humming

        stack.humming = Humming(*checkpoint, [TOP_K * tokens for tokens in token_counts])
        report.note(
            f"Humming {VERSION} has no backward. Each row shows the faster of its grouped and indexed modes."
        )
    return stack


def race(report: Report, libraries: list[Path], token_counts: list[int], with_lora: bool) -> None:
    torch.manual_seed(0)
    builds, card = [Build(path) for path in libraries], Card()
    report.note(str(card))
    report.note(
        f"{EXPERTS} experts, top {TOP_K}, unevenly routed. bf16 is torch._grouped_mm on expanded weights."
    )
    for name, (rows, cols) in SHAPES.items():
        base = experts(report, builds[0], rows, cols, token_counts)
        lora = (bf16_stack(RANK, cols), bf16_stack(rows, RANK)) if with_lora else None
        for tokens in token_counts:
            label = f"{name}, {tokens:,} tokens"
            Race(report, card, builds, label, route(tokens)).all_products(
                base, lora, tokens >= TRAINING_TOKENS
            )


def run(report: Report, build: Path) -> None:
    race(report, [build / "libbench_products.so"], TOKENS, with_lora=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("builds", nargs="+", type=Path, help="each gets a row, in this order")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--lora", action="store_true", help="also time the adapter's products")
    options = parser.parse_args()
    report = Report()
    print(HEADING)
    race(report, options.builds, options.tokens, options.lora)
    report.finish()


if __name__ == "__main__":
    main()

"""Times qhost's expert products beside bf16 torch._grouped_mm, at GLM-5.2's shapes.

    cmake --build build --target bench_products
    python tools/bench/products.py build/libbench_products.so [ANOTHER_BUILD.so ...]

Both sides get the same random data and the same uneven routing, and their outputs are compared before
they are timed. A ratio is PyTorch's time over qhost's.
"""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

EXPERTS, TOP_K, RANK = 256, 8, 64
SHAPES = {"gate": (2048, 6144), "down": (6144, 2048)}
TENSOR_SCALE = 2.0**-9  # a power of two, so that PyTorch's bf16 weights are exact too
TRAINING_TOKENS = 2048  # from here up, the backward pass is timed as well
DTYPE_BF16, DTYPE_NVFP4 = 1, 2

Call = Callable[[], object]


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
    storage: tuple[torch.Tensor, ...] = ()


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


class Build:
    """One build of products.c. It has its own stream, so `wait` must separate its work from PyTorch's."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path.resolve()))
        self.library.bench_open.restype = self.library.bench_wait.restype = ctypes.c_char_p
        self.library.bench_nvfp4_bytes.restype = ctypes.c_size_t
        if why := self.library.bench_open():
            sys.exit(why.decode())

    def wait(self) -> None:
        if failure := self.library.bench_wait():
            sys.exit(failure.decode())
        torch.cuda.synchronize()


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def bf16_stack(rows: int, cols: int) -> Stack:
    values = normal(EXPERTS, rows, cols)
    return Stack(values, Weight(address(values), DTYPE_BF16, EXPERTS, rows, cols))


def nvfp4_stack(build: Build, rows: int, cols: int) -> Stack:
    empty_bytes = partial(torch.empty, device="cuda", dtype=torch.uint8)
    packed = empty_bytes(EXPERTS, build.library.bench_nvfp4_bytes(rows, cols))
    tensor_scales = torch.full((EXPERTS,), TENSOR_SCALE, device="cuda")
    weight = Weight(address(packed), DTYPE_NVFP4, EXPERTS, rows, cols, address(tensor_scales))
    codes, scales = empty_bytes(rows, cols // 2), empty_bytes(rows, cols // 16)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    code_values = torch.cat([magnitudes, -magnitudes]) * TENSOR_SCALE
    expanded = normal(EXPERTS, rows, cols)
    for index, matrix in enumerate(expanded):
        build.wait()
        pointers = map(address, (codes, scales, matrix))
        build.library.bench_quantize(ctypes.byref(weight), index, *pointers, ctypes.c_float(TENSOR_SCALE))
        build.wait()
        blocks = code_values[torch.stack([codes & 15, codes >> 4], -1).int()].view(rows, -1, 16)
        matrix.copy_((blocks * scales.view(torch.float8_e4m3fn).float()[..., None]).view(rows, cols))
    return Stack(expanded, weight, (packed, tensor_scales))


def route(tokens: int) -> torch.Tensor:
    """Where each expert's rows start. Some experts are several times as popular as others."""
    scores = torch.randn(tokens, EXPERTS, device="cuda") + 0.2 * torch.randn(EXPERTS, device="cuda")
    counts = scores.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def seconds(call: Call, wait: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


@dataclass
class Race:
    builds: list[Build]
    label: str
    starts: torch.Tensor

    def run(
        self, name: str, peer: Callable[[], torch.Tensor], ours: Callable[[Build], object], out: torch.Tensor
    ) -> None:
        wanted = peer()
        for build in self.builds:
            out.zero_()
            build.wait()
            ours(build)
            build.wait()
            error = float((out - wanted).norm() / wanted.norm())
            if not error < 5e-3:
                sys.exit(f"{self.label} {name}: the outputs differ by {error:.1e}")
        sides: list[tuple[Call, Call]] = [(peer, torch.cuda.synchronize)]
        sides += [(partial(ours, build), build.wait) for build in self.builds]
        repeats = [max(4, round(0.01 / seconds(call, wait, 1))) for call, wait in sides]
        rounds = [
            [seconds(*side, count) for side, count in zip(sides, repeats, strict=True)] for _ in range(5)
        ]
        theirs, *times = map(statistics.median, zip(*rounds, strict=True))
        columns = "".join(f" | {1e3 * each:6.3f} ms {theirs / each:4.2f}x" for each in times)
        print(f"{self.label} {name:12} torch {1e3 * theirs:6.3f} ms{columns}", flush=True)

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

        first = address(out), address(x), ctypes.byref(stack.weight)
        second = address(low), ctypes.byref(factor.weight) if factor else None
        arguments = *first, *second, address(self.starts), rows, ctypes.c_bool(transposed)
        self.run(name, peer, lambda build: build.library.bench_product(*arguments), out)

    def gradient(self, name: str, stack: Stack) -> None:
        """qhost adds to an fp32 gradient, while PyTorch only writes a bf16 one."""
        rows, ends = int(self.starts[-1]), self.starts[1:]
        d_out, x = normal(rows, stack.weight.rows), normal(rows, stack.weight.cols)
        out = stack.expanded.float()
        arguments = address(out), ctypes.byref(stack.weight), *map(address, (d_out, x, self.starts)), rows
        peer = partial(torch._grouped_mm, d_out.T, x, offs=ends)
        self.run(name, peer, lambda build: build.library.bench_gradient(*arguments), out)


def race_shape(builds: list[Build], name: str, token_counts: list[int], lora: bool) -> None:
    rows, cols = SHAPES[name]
    base, a, b = nvfp4_stack(builds[0], rows, cols), bf16_stack(RANK, cols), bf16_stack(rows, RANK)
    for tokens in token_counts:
        race = Race(builds, f"{name} {tokens:5}", route(tokens))
        training = tokens >= TRAINING_TOKENS
        race.product("x W^T", base, False)
        if training:
            race.product("dy W", base, True)
        if lora:
            race.product("x A^T", a, False)
            race.product("x W^T + LoRA", base, False, b)
        if lora and training:
            race.product("dy B", b, True)
            race.product("dy W + LoRA", base, True, a)
            race.gradient("dA", a)
            race.gradient("dB", b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("builds", nargs="+", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 64, 512, 2048, 8192, 16384])
    parser.add_argument("--lora", action="store_true", help="also time the adapter's products")
    options = parser.parse_args()
    builds = [Build(path) for path in options.builds]
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in SHAPES:
        race_shape(builds, name, options.tokens, options.lora)


if __name__ == "__main__":
    main()

"""Humming's NVFP4 kernels for a stack of experts, with bf16 activations and its own choice of tiles."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import humming
import torch
from humming import ops
from humming.config import ComputeConfig
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from timing import Call

VERSION = humming.__version__
MODES = ["grouped_contiguous", "indexed"]  # its third, masked, pads every expert's rows to the longest


class Humming:
    def __init__(
        self, codes: torch.Tensor, scales: torch.Tensor, tensor_scales: torch.Tensor, row_counts: list[int]
    ) -> None:
        """Takes a checkpoint's tensors, stacked. It compiles only the kernels that `row_counts` need."""
        experts, rows, half_cols = codes.shape
        schema = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        self.layer = HummingLayer(
            rows, 2 * half_cols, schema, num_experts=experts, torch_dtype=torch.bfloat16
        )
        given = {
            "weight": codes,
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_scale_2": tensor_scales[:, None],
        }
        for name, tensor in given.items():
            setattr(self.layer, name, torch.nn.Parameter(tensor, requires_grad=False))
        self.layer.transform()
        self.tiles = {mode: {count: self.choose_tiles(mode, count) for count in row_counts} for mode in MODES}
        with ThreadPoolExecutor() as pool:
            self.kernels = {mode: pool.submit(self.compile, mode) for mode in MODES}

    def choose_tiles(self, mode: str, rows: int) -> dict[str, tuple[int, ...]]:
        return dict(get_heuristics_config(self.layer.humming_config, shape_m=rows, gemm_type=mode))

    def compile(self, mode: str) -> torch.Tensor:
        by_rows = [(rows - 1, rows, tiles) for rows, tiles in self.tiles[mode].items()]
        configs = self.layer.humming_config.to_str(), ComputeConfig(gemm_type=mode).to_str()
        return HummingKernel.prepare_kernels(*configs, by_rows, self.layer.weight.device)

    def product(self, mode: str, out: torch.Tensor, x: torch.Tensor, starts: torch.Tensor) -> Call:
        """The bare launch. Sorting and padding the routing happens here, and isn't timed."""
        expert_of_row = torch.repeat_interleave(starts.diff()).int()[:, None]
        block_rows = self.tiles[mode][len(x)]["block_shape"][0]
        _, *routing = generate_moe_tensors(expert_of_row, len(starts) - 1, mode, block_rows)
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        tensors = dict(zip(names, routing, strict=True))
        tensors |= {
            name: getattr(self.layer, name) for name in ("weight", "weight_scale", "weight_scale_2", "locks")
        }
        return partial(
            ops.launch_kernel, configs=self.kernels[mode].result(), inputs=x, outputs=out, **tensors
        )

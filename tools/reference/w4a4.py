"""W4A4 by independent implementations: NVIDIA's ModelOpt quantizes, and torchao lays the scales out.

make_case.py uses quantize_inputs. As a script, it writes the bytes that tests/unit/w4a4_test.c expects:

  w4a4.py tests/fixtures/w4a4.safetensors
"""

import sys
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, silu

if not hasattr(torch.jit, "script"):  # ModelOpt 0.49 decorates with it, and recent PyTorch has dropped it
    torch.jit.script = lambda function: function

from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor  # noqa: E402


def row_scales(x: Tensor) -> Tensor:
    """Each row's own tensor scale, [rows, 1]. A row of zeros takes 1."""
    scales = torch.stack([NVFP4QTensor.get_weights_scaling_factor_2(row) for row in x])
    return torch.where(scales > 0, scales, 1.0)[:, None]


def quantize(x: Tensor, tensor_scale: Tensor) -> tuple[Any, Tensor]:
    packed, scales, _ = NVFP4QTensor.quantize(x.clone(), 16, weights_scaling_factor_2=tensor_scale)
    return packed, scales


def rounding_error(x: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """What quantizing adds to x. It has no gradient, which passes x's straight through."""
    rows = x.detach().flatten(0, -2).float()
    scale = row_scales(rows) if tensor_scale is None else tensor_scale
    packed, scales = quantize(rows, scale)
    rounded = packed.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
    return rounded.view_as(x).to(x.dtype) - x.detach()


def quantize_inputs(model: Any, nvfp4: dict[str, Tensor], input_scales: dict[str, Tensor] | None) -> None:
    """Make each of the `nvfp4` matrices see its input quantized, while a merged adapter sees it plain."""

    def correction(name: str, x: Tensor) -> Tensor | float:
        if name not in nvfp4 or "kv_b_proj" in name:
            return 0.0
        return linear(
            rounding_error(x, input_scales[name] if input_scales else None), nvfp4[name].to(x.dtype)
        )

    def after_linear(name: str, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + correction(f"{name}.weight", inputs[0])

    def run_experts(name: str, experts: Any, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for e in picks.unique().tolist():
            token, slot = torch.where(picks == e)
            gate, up = linear(x[token], experts.gate_up_proj[e]).chunk(2, -1)
            gate = gate + correction(f"{name}.{e}.gate_proj.weight", x[token])
            hidden = silu(gate) * (up + correction(f"{name}.{e}.up_proj.weight", x[token]))
            down = linear(hidden, experts.down_proj[e]) + correction(f"{name}.{e}.down_proj.weight", hidden)
            out = out.index_add(0, token, (down * weights[token, slot, None]).to(x.dtype))
        return out

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(partial(after_linear, name))
        elif name.endswith(".experts"):
            module.forward = partial(run_experts, name, module)


def main() -> None:
    from torchao.prototype.mx_formats.utils import to_blocked

    torch.manual_seed(0)
    # Two tiles each way, both partly filled. Rows run from saturating to below the smallest scale.
    x = torch.randn(150, 80) * 2.0 ** torch.linspace(6, -20, 150)[:, None]
    x[7], x[8, 16:32] = 0, 0
    x[9] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(10) * torch.tensor(
        [1, -1]
    ).repeat_interleave(40)  # ties
    x = x.bfloat16()
    tensors = {"input": x}
    for name, scale in dict(
        stored=torch.tensor(2.0**-6), odd=torch.tensor(0.0037), dynamic=row_scales(x)
    ).items():
        packed, scales = quantize(x, scale)
        tensors[f"{name}.tensor_scales"] = scale.expand(len(x), 1).flatten().contiguous()
        tensors[f"{name}.codes"] = packed._quantized_data
        tensors[f"{name}.scales"] = to_blocked(scales.view(torch.uint8))
    save_file(tensors, sys.argv[1])


if __name__ == "__main__":
    main()

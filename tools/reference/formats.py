"""Matrices in the formats that checkpoints use, and the configs that describe them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_BLOCK = (32, 24)  # published checkpoints have 128 x 128; this leaves small matrices ragged
FORMATS = ["nvfp4", "fp8", "fp8-row", "fp8-block"]
LAYOUTS = ["modelopt", "modelopt-file", "compressed-tensors", "fp8", "mxfp4"]


@dataclass
class Encoded:
    parts: dict[str, Tensor]  # by what follows the module's name
    decoded: Tensor


def pack(values: Tensor) -> Tensor:
    """The nearest E2M1 codes, two to a byte."""
    distance = (values.abs()[..., None] - E2M1).abs()
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # a tie goes to the even code
    codes = (even_first[distance[..., even_first].argmin(-1)] + 8 * (values < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return packed codes [out, in/2], E4M3 block scales [out, in/16] and the tensor scale."""
    tensor_scale = weight.abs().max() / (6 * 448)
    blocks = weight.view(len(weight), -1, 16)
    scales = (blocks.abs().amax(-1) / 6 / tensor_scale).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    return pack((blocks / (scales.float() * tensor_scale)[..., None]).flatten(1)), scales, tensor_scale


def decode(packed: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.cat([E2M1, -E2M1])[codes] * scales.float().repeat_interleave(16, 1) * tensor_scale


def encode_nvfp4(weight: Tensor, layout: str, input_scale: Tensor) -> Encoded:
    packed, scales, tensor_scale = quantize(weight)
    if layout == "compressed-tensors":
        parts = dict(
            weight_packed=packed,
            weight_global_scale=1 / tensor_scale[None],
            input_global_scale=1 / input_scale[None],
        )
    else:
        parts = dict(weight=packed, weight_scale_2=tensor_scale, input_scale=input_scale)
    return Encoded(parts | dict(weight_scale=scales), decode(packed, scales, tensor_scale))


def encode_fp8(weight: Tensor, kind: str, layout: str, input_scale: Tensor) -> Encoded:
    rows, cols = weight.shape
    down, across = {"fp8": (rows, cols), "fp8-row": (1, cols), "fp8-block": FP8_BLOCK}[kind]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (down, across), ceil_mode=True)[0] / 448
    if layout == "compressed-tensors":
        scales = (scales * 1.01).bfloat16()  # so that rounding them can't overflow a code
    each = scales.float().repeat_interleave(down, 0).repeat_interleave(across, 1)[:rows, :cols]
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    if kind == "fp8":
        parts = dict(weight_scale=scales.squeeze(), input_scale=input_scale)
    else:
        parts = {"weight_scale_inv" if layout == "fp8" else "weight_scale": scales}
    return Encoded(parts | dict(weight=codes), codes.float() * each)


def encode_mxfp4(stack: Tensor) -> Encoded:
    """`stack` is [experts, inputs, outputs], and transformers decodes it."""
    blocks = stack.float().mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    codes, scales = pack(blocks / 2 ** exponents[..., None]), (exponents + 127).to(torch.uint8)
    return Encoded(dict(blocks=codes, scales=scales), convert_moe_packed_tensors(codes, scales).float())


def encode(weight: Tensor, kind: str, layout: str, input_scale: Tensor) -> Encoded:
    if kind == "nvfp4":
        return encode_nvfp4(weight, layout, input_scale)
    return encode_fp8(weight, kind, layout, input_scale)


def quantization_config(layout: str, kinds: dict[str, str], plain: list[str]) -> dict[str, Any]:
    """`kinds` has the format of each quantized module, and `plain` names the others."""
    if layout == "mxfp4":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return dict(quant_method="mxfp4", modules_to_not_convert=kept)
    if layout == "fp8":
        return dict(
            quant_method="fp8",
            fmt="e4m3",
            activation_scheme="dynamic",
            weight_block_size=FP8_BLOCK,
            modules_to_not_convert=plain,
        )
    if layout == "modelopt-file":
        return dict(quant_algo="NVFP4", group_size=16, exclude_modules=plain)
    if len(set(kinds.values())) > 1:
        layers = {
            name.partition("experts.")[0] + "experts" * ("experts." in name): kind
            for name, kind in kinds.items()
        }
        return dict(
            quant_method=layout,
            quant_algo="MIXED_PRECISION",
            quantized_layers={name: dict(quant_algo=kind.upper()) for name, kind in layers.items()},
        )
    if "nvfp4" in kinds.values():
        fp4 = dict(num_bits=4, type="float", group_size=16, dynamic=False)
        group = dict(targets=["Linear"], weights=fp4, input_activations=fp4)
        packing = dict(quant_algo="NVFP4") if layout == "modelopt" else dict(format="nvfp4-pack-quantized")
    else:
        group = dict(targets=["Linear"], weights=dict(num_bits=8, type="float", strategy="channel"))
        packing = dict(quant_algo="FP8") if layout == "modelopt" else dict(format="float-quantized")
    return dict(packing, quant_method=layout, config_groups=dict(group_0=group), ignore=plain)

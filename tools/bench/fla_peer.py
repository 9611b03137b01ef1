"""A Qwen3.5 mixture in transformers, with the delta rule from flash-linear-attention (fla).

The experts and the LoRA are transformers_peer.py's. It is written for fla-core 0.6.2.
"""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from fla.modules import FusedRMSNormGated
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen
from transformers_peer import add_lora, random_tokens, training_seconds
from triton.runtime.autotuner import Autotuner

# By itself, transformers takes only the delta rule from fla.
VARIANTS = {"transformers with fla": False, "with fla's convolution and norm too": True}
LOSS_ROWS = 1024
SPARE_BYTES = 3 << 30
stock_convolution = qwen.causal_conv1d_fn
prune_configs = Autotuner.prune_configs


def prune_and_compile(tuner: Autotuner, named: dict[str, Any]) -> Any:
    """Triton would compile fla's 200 or so candidates one by one, for minutes."""
    configs = prune_configs(tuner, named)
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for config in configs:
            tuner.fn.run(**tuner.nargs | named | config.all_kwargs() | {"warmup": True})
    return configs


Autotuner.prune_configs = prune_and_compile


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("transformers", "fla-core", "triton", "torch"))


def fla_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: object) -> Tensor:
    """x is [sequences, channels, tokens], where fla has the channels last."""
    return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT


def chunked_backward(model: nn.Module, ids: Tensor) -> Tensor:
    """Returns the loss. All the logits at once would take the room of many layers' activations."""
    hidden = model.model(ids, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
    rows, loss = hidden.detach().requires_grad_(), hidden.new_zeros((), dtype=torch.float32)
    for some, labels in zip(rows.split(LOSS_ROWS), ids[:, 1:].flatten().split(LOSS_ROWS), strict=True):
        share = F.cross_entropy(model.lm_head(some).float(), labels, reduction="sum") / len(rows)
        share.backward()
        loss += share.detach()
    hidden.backward(rows.grad)
    return loss


class Hybrid:
    def __init__(self, folder: Path, rank: int, variant: str, small: bool = False) -> None:
        """A small one has few layers and experts, and the same kernels."""
        config = AutoConfig.from_pretrained(folder).get_text_config()
        if small:
            config.num_hidden_layers, config.layer_types, config.num_experts = 4, config.layer_types[:4], 16
        qwen.causal_conv1d_fn = fla_convolution if VARIANTS[variant] else stock_convolution
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = qwen.Qwen3_5MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
            for module in list(model.modules()):
                if VARIANTS[variant] and isinstance(module, qwen.Qwen3_5MoeGatedDeltaNet):
                    module.norm = FusedRMSNormGated(module.head_v_dim, eps=config.rms_norm_eps).bfloat16()
            self.model = add_lora(model, rank).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        self.layers = model.model.layers
        self.keep(len(self.layers) // 2)

    def __str__(self) -> str:
        return (
            f"It recomputed {len(self.layers) - self.kept} of {len(self.layers)} layers, held "
            f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB of tensors, and had a loss of {self.loss:.2f}."
        )

    @staticmethod
    def free() -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def keep(self, count: int) -> None:
        """The last layers keep their activations, and the others are recomputed."""
        self.kept = count
        for index, layer in enumerate(reversed(self.layers)):
            layer.gradient_checkpointing = index >= count

    def backward(self, model: nn.Module, ids: Tensor) -> None:
        self.loss = chunked_backward(model, ids)

    def warm_up(self, shapes: list[list[int]]) -> None:
        """Compiles and tunes the kernels. Without fla, transformers would take a slow path of its own."""
        for shape in shapes:
            self.backward(self.model, random_tokens(self.model, *shape))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self.backward(self.model, random_tokens(self.model, *shapes[0]))
        if not any(event.name == "ChunkGatedDeltaRuleFunctionBackward" for event in profile.events()):
            raise RuntimeError("transformers didn't use fla's delta rule")

    def fit(self, sequences: int, length: int) -> None:
        """Keeps as many layers' activations as there is room for."""
        self.keep(4)  # one of each kind, in their proportion
        before = torch.cuda.memory_allocated()
        hidden = self.model.model(random_tokens(self.model, sequences, length), use_cache=False)
        inputs = (len(self.layers) - 4) * hidden.last_hidden_state.nbytes
        layer = (torch.cuda.memory_allocated() - before - inputs) / 4
        del hidden
        self.free()
        moments = 2 * sum(p.nbytes for p in self.model.parameters() if p.requires_grad)
        logits = 16 * LOSS_ROWS * self.model.config.vocab_size
        room = torch.cuda.mem_get_info()[0] - moments - inputs - logits - SPARE_BYTES
        self.keep(max(0, min(len(self.layers), int(room / layer))))

    def step_seconds(self, sequences: int, length: int) -> float:
        while True:
            torch.cuda.reset_peak_memory_stats()
            try:
                return training_seconds(self.model, sequences, length, 3, self.backward)
            except torch.OutOfMemoryError:
                if not self.kept:
                    raise
            self.keep(max(0, self.kept - 2))
            self.model.zero_grad()
            self.free()

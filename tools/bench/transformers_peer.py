"""Training and sampling with transformers, and GLM-5.2's first five layers as the peer on a GPU.

Its experts are held in bf16 and run through torch._grouped_mm, so it pays nothing to decode NVFP4. Every MLP
and expert has a LoRA, never merged, trained by fused AdamW with bf16 state.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import mean_seconds, median_seconds
from torch import Tensor, nn
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM


def factor(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02))


def grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(x, weights.mT, offs=ends)


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.a, self.b = base, factor(rank, base.in_features), factor(base.out_features, rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + F.linear(F.linear(x, self.a), self.b)


class LoraExperts(nn.Module):
    def __init__(self, base: nn.Module, rank: int) -> None:
        super().__init__()
        experts, hidden, inner = base.down_proj.shape
        self.base, self.a_in = base, factor(experts, 2 * rank, hidden)
        self.b_gate, self.b_up = factor(experts, inner, rank), factor(experts, inner, rank)
        self.a_down, self.b_down = factor(experts, rank, inner), factor(experts, hidden, rank)

    def forward(self, x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
        experts, order = index.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(self.a_in), device=x.device), right=True).int()
        rows = x[order // index.shape[1]]
        gate, up = grouped(rows, self.base.gate_up_proj, ends).chunk(2, -1)
        low_gate, low_up = (low.contiguous() for low in grouped(rows, self.a_in, ends).chunk(2, -1))
        mid = F.silu(gate + grouped(low_gate, self.b_gate, ends)) * (up + grouped(low_up, self.b_up, ends))
        out = grouped(mid, self.base.down_proj, ends) + grouped(
            grouped(mid, self.a_down, ends), self.b_down, ends
        )
        return (out[order.argsort()].view(*index.shape, -1) * weight[..., None].to(x.dtype)).sum(1)


def add_lora(model: nn.Module, rank: int) -> nn.Module:
    for name, module in list(model.requires_grad_(False).named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, LoraExperts(module, rank))
        elif name.endswith((".gate_proj", ".up_proj", ".down_proj")):
            model.set_submodule(name, LoraLinear(module, rank))
    return model


def five_layer_glm(rank: int) -> nn.Module:
    """With seeded weights, on the default device."""
    config = GlmMoeDsaConfig(num_hidden_layers=5, index_topk_freq=4, index_skip_topk_offset=3)
    return add_lora(GlmMoeDsaForCausalLM._from_config(config, dtype=torch.bfloat16), rank)


def random_tokens(model: nn.Module, sequences: int, length: int) -> Tensor:
    return torch.randint(2, model.config.vocab_size, (sequences, length), device=model.device)


def plain_backward(model: nn.Module, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()


def training_seconds(
    model: nn.Module,
    sequences: int,
    length: int,
    runs: int,
    backward: Callable[[nn.Module, Tensor], None] = plain_backward,
) -> float:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)
    ids = random_tokens(model.train(), sequences, length)

    def step() -> None:
        backward(model, ids)
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, runs)


def sampling_seconds(
    model: nn.Module, prompts: int, samples: int, length: int, new: int, runs: int
) -> tuple[float, float]:
    """Of the whole call, and of a decoding step, which is what each token after the first adds."""
    ids = random_tokens(model.eval(), prompts, length).repeat_interleave(samples, 0)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0, "pad_token_id": 0}

    def seconds(count: int) -> float:
        return mean_seconds(
            lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **settings)
        )

    seconds(4)
    first, whole = (sorted(seconds(count) for _ in range(runs))[runs // 2] for count in (1, new))
    return whole, (whole - first) / (new - 1)

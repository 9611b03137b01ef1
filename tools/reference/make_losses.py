"""Write tests/lua/losses.json: each RL loss and its gradient, as PyTorch computes them.

The model is tests/cases/llama, loaded by transformers and PEFT. The losses are written from their formulas on
padded [sequences, positions] tensors, and share nothing with qhost's. Needs torch, transformers and peft.
"""

import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
CASE = ROOT / "tests/cases/llama"
SHOWN = "base_model.model.model.layers.0.self_attn.k_proj.lora_B"  # its gradient passes through every layer
REWARDS = [[1.0, 0.0, 0.25, 0.0], [2.0, -1.0, 0.5], [3.0], [0.5, 0.5]]
LENGTHS = [[10, 3, 9, 6], [1, 7, 4], [5], [2, 8]]
PAIRS = [(0, 1), (2, 3), (5, 4), (0, 3), (8, 9)]
MAX_TOKENS, OVERLONG_BUFFER = 10, 2

Terms = dict[str, Tensor]


def draw_sequences(rng: random.Random) -> list[dict[str, Any]]:
    """Ragged groups with holes in their masks. One is tempered, and one has only some ids to choose among."""
    sequences = []
    for group, lengths in enumerate(LENGTHS):
        prompt = [rng.randrange(2, 67) for _ in range(3 + group)]
        ids = list(range(20, 30) if group == 1 else range(2, 67))
        extras: dict[int, dict[str, Any]] = {0: dict(temperature=0.7), 1: dict(allowed=ids)}
        for length, reward in zip(lengths, REWARDS[group], strict=True):
            mask = [0] * len(prompt) + [int(i != 2 or length > 8) for i in range(length)]
            tokens = prompt + rng.choices(ids, k=length)
            sequence = dict(tokens=tokens, mask=mask, group=group + 1, reward=reward)
            sequences.append(sequence | extras.get(group, {}))
    return sequences


def padded(rows: list[list[Any]]) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows])


def score(logits: Tensor, ids: Tensor, sequences: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
    """The log-prob and the entropy at each position but the first."""
    scaled = logits[:, :-1] / torch.tensor([s.get("temperature", 1.0) for s in sequences])[:, None, None]
    barred = torch.zeros(len(sequences), 1, logits.shape[-1], dtype=torch.bool)
    for row, sequence in zip(barred, sequences, strict=True):
        row[0] = torch.tensor([i not in sequence.get("allowed", [i]) for i in range(row.shape[1])])
    table = scaled.masked_fill(barred, -1e4).log_softmax(-1)
    return table.gather(-1, ids[:, 1:, None])[..., 0], -(table.exp() * table).sum(-1)


def advantages(rewards: Tensor, kind: str) -> Tensor:
    """One row for each sequence."""
    rows = []
    for group in rewards.detach().split([len(group) for group in REWARDS]):
        if len(group) == 1:
            rows.append(torch.zeros_like(group))
        elif kind == "others":
            rows.append(group - (group.sum() - group) / (len(group) - 1))
        else:
            rows.append((group - group.mean()) / (group.std() + 1e-6 if kind == "normalized" else 1))
    return torch.cat(rows)[:, None]


class Losses:
    """Each method named in CASES returns the loss's terms, and leaves in `clipped` where its ratio was cut."""

    def __init__(self, mask: Tensor, logp: Tensor, entropy: Tensor, ref: Tensor) -> None:
        self.mask, self.logp, self.entropy, self.ref = mask, logp, entropy, ref
        drift = 0.9 * torch.randn_like(logp)
        drift[:, 7] = -2  # a ratio beyond CISPO's bound
        self.old = (logp.detach() + drift).round(decimals=4) * mask
        self.sampled = (self.old + 0.6 * torch.randn_like(logp)).round(decimals=4) * mask
        self.lengths = mask.sum(1, keepdim=True)
        self.rewards = torch.tensor([reward for group in REWARDS for reward in group])
        self.clipped = torch.zeros_like(mask)

    def token_mean(self, values: Tensor) -> Tensor:
        return (values * self.mask).sum() / self.mask.sum()

    def ppo(self, ratio: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
        plain, cut = -advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high)
        self.clipped = (cut > plain) * self.mask
        return torch.maximum(plain, cut)

    def token_ppo(self, kind: str, rewards: Tensor | None = None, high: float = 0.2) -> Tensor:
        advantage = advantages(self.rewards if rewards is None else rewards, kind)
        return self.ppo((self.logp - self.old).exp(), advantage, 0.2, high) * self.mask

    def grpo(self, weight: Tensor | float = 1.0, rewards: Tensor | None = None) -> Terms:
        return dict(policy=(weight * self.token_ppo("normalized", rewards) / self.lengths).sum(1).mean())

    def dr_grpo(self) -> Terms:
        return dict(policy=self.token_ppo("centred").sum() / (len(self.mask) * MAX_TOKENS))

    def rloo(self) -> Terms:
        return dict(policy=self.token_ppo("others").sum(1).mean())

    def dapo(self) -> Terms:
        excess = self.lengths[:, 0] - (MAX_TOKENS - OVERLONG_BUFFER)
        shaped = self.rewards + (-excess / OVERLONG_BUFFER).clamp(max=0)
        return dict(policy=self.token_mean(self.token_ppo("normalized", shaped, high=0.28)))

    def gspo(self) -> Terms:
        ratio = (((self.logp - self.old) * self.mask).sum(1, keepdim=True) / self.lengths).exp()
        return dict(policy=self.ppo(ratio, advantages(self.rewards, "normalized"), 3e-4, 4e-4).mean())

    def cispo(self) -> Terms:
        ratio, advantage = (self.logp - self.old).exp(), advantages(self.rewards, "normalized")
        self.clipped = (ratio > 5) * (advantage != 0) * self.mask
        return dict(policy=self.token_mean(-ratio.clamp(max=5).detach() * advantage * self.logp))

    def reinforce(self) -> Terms:
        return dict(policy=self.token_mean(-advantages(self.rewards, "normalized") * self.logp))

    def regularized(self) -> Terms:
        gap = self.ref - self.logp
        return self.reinforce() | dict(
            k1=0.05 * self.token_mean(-gap),
            k2=0.2 * self.token_mean(gap.square() / 2),
            k3=0.3 * self.token_mean(gap.exp() - gap - 1),
            entropy=-0.1 * self.token_mean(self.entropy),
        )

    def mixed(self) -> Terms:
        """One term that pulls on both the log-prob and the entropy, so that their inner product counts."""
        return self.reinforce() | dict(both=self.token_mean(0.3 * self.logp + self.entropy))

    def k1_in_reward(self) -> Terms:
        return self.grpo(rewards=self.rewards - 0.1 * ((self.sampled - self.ref) * self.mask).sum(1))

    def truncated(self) -> Terms:
        return self.grpo((self.old - self.sampled).exp().clamp(0, 2))

    def masked(self, weight: Tensor | None = None, low: float = 0.5, high: float = 2) -> Terms:
        weight = (self.old - self.sampled).exp() if weight is None else weight
        inside = (weight >= low) & (weight <= high)
        terms = self.grpo(torch.where(inside, weight, 0))
        self.clipped = self.clipped * inside
        return terms

    def masked_by_sequence(self) -> Terms:
        return self.masked((self.old - self.sampled).sum(1, keepdim=True).exp(), 0, 3)

    def dpo(self) -> Terms:
        gains = ((self.logp - self.ref) * self.mask).sum(1)
        margins = torch.stack([gains[chosen] - gains[rejected] for chosen, rejected in PAIRS])
        return dict(dpo=-torch.nn.functional.logsigmoid(0.1 * margins).mean())


CASES: list[Callable[[Losses], Terms]] = [
    *(Losses.grpo, Losses.dr_grpo, Losses.rloo, Losses.dapo, Losses.gspo, Losses.cispo, Losses.dpo),
    *(Losses.regularized, Losses.mixed, Losses.k1_in_reward),
    *(Losses.truncated, Losses.masked, Losses.masked_by_sequence),
]


def describe(terms: Terms, losses: Losses, logits: Tensor, factors: dict[str, Tensor]) -> dict[str, Any]:
    norms = {
        name: torch.autograd.grad(term, logits, retain_graph=True)[0].norm() for name, term in terms.items()
    }
    total = torch.stack(list(terms.values())).sum()
    gradients = dict(
        zip(factors, torch.autograd.grad(total, list(factors.values()), retain_graph=True), strict=True)
    )
    return dict(
        terms={name: term.item() for name, term in terms.items()},
        gradient_shares={name: (norm / sum(norms.values())).item() for name, norm in norms.items()},
        clip_fraction=losses.token_mean(losses.clipped).item(),
        grad_norm=math.hypot(*(gradient.norm().item() for gradient in gradients.values())),
        gradient=[float(f"{value:.7g}") for value in gradients[f"{SHOWN}.default.weight"].flatten().tolist()],
    )


def main() -> None:
    torch.set_default_dtype(torch.float64)
    base = AutoModelForCausalLM.from_pretrained(CASE / "model", dtype=torch.float64)
    model = PeftModel.from_pretrained(base, CASE / "adapter", is_trainable=True).double().eval()
    factors = {name: value for name, value in model.named_parameters() if value.requires_grad}
    torch.manual_seed(0)
    sequences = draw_sequences(random.Random(0))
    ids, mask = (
        padded([s["tokens"] for s in sequences]),
        padded([s["mask"] for s in sequences])[:, 1:].double(),
    )
    with torch.no_grad(), model.disable_adapter():
        ref, _ = score(model(ids).logits, ids, sequences)
    logits = model(ids).logits
    losses = Losses(mask, *score(logits, ids, sequences), ref)
    for sequence, old, sampled in zip(sequences, losses.old, losses.sampled, strict=True):
        end = len(sequence["tokens"]) - 1
        sequence |= dict(old_logp=[0, *old[:end].tolist()], sample_logp=[0, *sampled[:end].tolist()])

    results = {}
    for case in CASES:
        losses.clipped = torch.zeros_like(mask)
        results[case.__name__] = describe(case(losses), losses, logits, factors)
    pairs = [[chosen + 1, rejected + 1] for chosen, rejected in PAIRS]
    stored = dict(
        sequences=sequences, pairs=pairs, max_tokens=MAX_TOKENS, shown=f"{SHOWN}.weight", cases=results
    )
    (ROOT / "tests/lua/losses.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()

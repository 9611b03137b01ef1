"""Write a small checkpoint with an MTP layer, and the drafts that PyTorch computes from it.

OUT_DIR is a glm_moe_dsa model, whose weights also serve as deepseek_v3, without their indexers. FAMILY.json there has
that family's `config`, and `runs`: greedy completions, with the drafts that follow each of their tokens.

The MTP layer is as vLLM's deepseek_mtp.py has it, around transformers' decoder layer. Every draft is computed from
the whole sequence, with no cache.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from make_case import COMMON, GLM, Weights, bf16, build_model, fused, random_weights
from safetensors.torch import save_file
from torch import Tensor

LAYERS, HIDDEN, DRAFTS, NEW_TOKENS = 2, 32, 3, 14
FIELDS: dict[str, Any] = (COMMON | GLM) | dict(
    vocab_size=125,
    hidden_size=HIDDEN,
    intermediate_size=64,
    moe_intermediate_size=32,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_nope_head_dim=8,
    qk_rope_head_dim=8,
    v_head_dim=16,
    index_head_dim=16,
    index_topk=24,  # which the completions pass
)


def build(family: str, layers: int) -> Any:
    """The last layer is a mixture of experts."""
    fields = FIELDS | dict(num_hidden_layers=layers, first_k_dense_replace=layers - 1)
    fields["indexer_types"] = ["full"] * layers
    if family == "deepseek_v3":
        fields = {key: value for key, value in fields.items() if not key.startswith("index")}
    return build_model(family, fields, False)


class Drafter:
    """The trunk, and a model of one layer that stands for the MTP layer's decoder layer and its last norm."""

    def __init__(self, family: str, trunk: Weights, layer: Weights, own: Weights) -> None:
        self.trunk, self.layer, self.own = build(family, LAYERS), build(family, 1), own
        self.trunk.load_state_dict(fused(trunk, self.trunk))
        self.layer.load_state_dict(fused(layer, self.layer))
        self.reads_no_drafts = family == "glm_moe_dsa"

    def norm(self, name: str, x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (HIDDEN,), self.own[f"{name}.weight"], FIELDS["rms_norm_eps"])

    def best(self, state: Tensor, allowed: list[int]) -> list[Any]:
        """The likeliest token, its log-prob, and the distribution's entropy."""
        ids = torch.tensor(allowed or range(self.trunk.config.vocab_size))
        logp = self.trunk.lm_head(state)[ids].log_softmax(-1)
        return [int(ids[logp.argmax()]), float(logp.max()), float(-(logp.exp() * logp).sum())]

    def states(self, tokens: list[int]) -> Tensor:
        return torch.as_tensor(self.trunk.model(torch.tensor([tokens])).last_hidden_state[0])

    def drafts(self, tokens: list[int], allowed: list[int]) -> list[list[Any]]:
        following, states, drafts = tokens[1:], self.states(tokens[:-1]), []
        for _ in range(DRAFTS):
            embedded = self.trunk.model.embed_tokens(torch.tensor(following))
            embedded[0] = 0
            both = torch.cat([self.norm("enorm", embedded), self.norm("hnorm", states)], -1)
            hidden = torch.ones(len(following), len(following)).triu(1).bool()
            hidden[:, len(tokens) - 1 :] |= self.reads_no_drafts
            state = self.layer.model(
                inputs_embeds=(both @ self.own["eh_proj.weight"].T)[None],
                attention_mask=torch.zeros(hidden.shape).masked_fill(hidden, -1e30)[None, None],
            ).last_hidden_state[0, -1]
            drafts.append(self.best(state, allowed))
            following, states = [*following, drafts[-1][0]], torch.cat([states, state[None]])
        return drafts

    def run(self, prompt: list[int], allowed: list[int]) -> dict[str, Any]:
        tokens, drafts = list(prompt), []
        for _ in range(NEW_TOKENS):
            tokens.append(self.best(self.states(tokens)[-1], allowed)[0])
            drafts.append(self.drafts(tokens, allowed))
        return dict(prompt=prompt, allowed=allowed, tokens=tokens[len(prompt) :], drafts=drafts)


def main(out: Path) -> None:
    torch.manual_seed(0)
    trunk, layer = random_weights(build("glm_moe_dsa", LAYERS)), random_weights(build("glm_moe_dsa", 1))
    own = {f"{name}.weight": bf16(1 + 0.3 * torch.randn(HIDDEN)) for name in ("enorm", "hnorm")}
    own["eh_proj.weight"] = bf16(torch.randn(HIDDEN, 2 * HIDDEN) / 8)
    own["shared_head.norm.weight"] = layer["model.norm.weight"]
    own |= {n.removeprefix("model.layers.0."): t for n, t in layer.items() if n.startswith("model.layers.0.")}
    tensors = trunk | {f"model.layers.{LAYERS}.{name}": tensor for name, tensor in own.items()}
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, out / "model.safetensors")
    prompts = [torch.randint(2, 125, (length,)).tolist() for length in (19, 3)]
    for family in ("glm_moe_dsa", "deepseek_v3"):
        drafter = Drafter(family, trunk, layer, own)
        config = drafter.trunk.config.to_dict() | dict(num_nextn_predict_layers=1)
        config["index_share_for_mtp_iteration"] = drafter.reads_no_drafts
        with torch.no_grad():
            runs = [drafter.run(prompts[0], []), drafter.run(prompts[0], [7, 9]), drafter.run(prompts[1], [])]
        (out / f"{family}.json").write_text(json.dumps(dict(config=config, runs=runs)))
        if family == "glm_moe_dsa":
            (out / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

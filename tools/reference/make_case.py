"""Write a small checkpoint, an adapter, and the values that transformers computes for them.

OUT_DIR/model/             Hugging Face folder in two shards (no tokenizer)
OUT_DIR/adapter/           PEFT folder, one LoRA pair per module and per expert
OUT_DIR/expected.json      sequences with log-probs and entropies, with and without the adapter
OUT_DIR/grads.safetensors  gradient of  sum(mask * (weight * logp + 0.1 * entropy))

Reference arithmetic is float32 on the decoded weights. Needs torch and transformers 5.17 or later.
"""

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

Weights = dict[str, Tensor]
Scores = list[tuple[Tensor, Tensor]]

LORA_SCALE, ENTROPY_COEF = 2, 0.1
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MLP = r"\.mlp\..*(gate|up|down)_proj\.weight$"
EVERY_PROJECTION = r"(_proj|_mqa)\.weight$"
COMMON = dict(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=512,
    max_position_embeddings=4096,
    bos_token_id=0,
    eos_token_id=1,
    rms_norm_eps=1e-5,
)
GQA = dict(num_hidden_layers=3, num_attention_heads=8, num_key_value_heads=4)
GLM = dict(
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    moe_intermediate_size=128,
    n_routed_experts=16,
    num_experts_per_tok=4,
    num_hidden_layers=5,
    first_k_dense_replace=1,
    qk_nope_head_dim=192,
    v_head_dim=256,
    index_topk=24,
    index_n_heads=32,
    indexer_types=["full", "full", "shared", "shared", "full"],
    rope_interleave=True,
    indexer_rope_interleave=True,
    rope_parameters=dict(rope_type="default", rope_theta=8e6),
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=256,
)

DEEPSEEK = {key: value for key, value in GLM.items() if not key.startswith("index")} | dict(
    num_hidden_layers=3,
    n_group=4,
    topk_group=2,
    qk_nope_head_dim=128,
    v_head_dim=128,
    rope_parameters=dict(
        rope_type="yarn",
        rope_theta=1e4,
        factor=8.0,
        beta_fast=32.0,
        beta_slow=1.0,
        mscale=1.0,
        mscale_all_dim=1.0,
        original_max_position_embeddings=512,
    ),
)
QWEN3_MOE = dict(
    GQA, head_dim=128, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=128, norm_topk_prob=True
)

# family: (config fields, quantized weights, adapted weights)
FAMILIES: dict[str, tuple[dict[str, Any], str, str]] = {
    "glm_moe_dsa": (GLM, r"\.experts\.\d+\.", MLP),
    "deepseek_v3": (DEEPSEEK, MLP, EVERY_PROJECTION),
    "qwen3_moe": (QWEN3_MOE, EVERY_PROJECTION, EVERY_PROJECTION),
    "qwen3": (dict(GQA, head_dim=128, tie_word_embeddings=True), EVERY_PROJECTION, MLP),
    "llama": (dict(GQA, head_dim=64, rope_parameters=LLAMA3_ROPE), r"$^", EVERY_PROJECTION),
}


def bf16(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16).float()


def quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return packed codes [out, in/2], E4M3 block scales [out, in/16] and the tensor scale."""
    tensor_scale = weight.abs().max() / (6 * 448)
    blocks = weight.view(len(weight), -1, 16)
    scales = (blocks.abs().amax(-1) / 6 / tensor_scale).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    values = (blocks / (scales.float() * tensor_scale)[..., None]).flatten(1)
    distance = (values.abs()[..., None] - E2M1).abs()
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # a tie goes to the even code
    codes = (even_first[distance[..., even_first].argmin(-1)] + 8 * (values < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales, tensor_scale


def decode(packed: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.cat([E2M1, -E2M1])[codes] * scales.float().repeat_interleave(16, 1) * tensor_scale


def random_weights(model: Any) -> Weights:
    """Weights under their on-disk names: one tensor per expert and projection."""
    shapes = {}
    for name, tensor in model.state_dict().items():
        stem, _, leaf = name.rpartition(".")
        if not stem.endswith(".experts"):
            shapes[name] = tensor.shape
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert in range(len(tensor)):
            shapes |= {
                f"{stem}.{expert}.{p}.weight": (tensor.shape[1] // len(parts), tensor.shape[2]) for p in parts
            }
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape)
        if len(shape) == 1:
            weights[name] = bf16(0.1 * noise + ("bias" not in name))
        elif "embed_tokens" in name and not model.config.tie_word_embeddings:
            weights[name] = bf16(2 * noise)  # a strong residual stream keeps rounding from snowballing
        else:  # each tensor gets its own spread, so a scale taken from another expert shows
            weights[name] = bf16(noise * (0.6 + torch.rand(())) / shape[1] ** 0.5)
    return weights


def fused(weights: Weights, model: Any) -> Weights:
    """The same weights under the names that transformers uses in memory."""
    state = {}
    for name, tensor in model.state_dict().items():
        stem, _, leaf = name.rpartition(".")
        if stem.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            state[name] = torch.stack(
                [torch.cat([weights[f"{stem}.{e}.{p}.weight"] for p in parts]) for e in range(len(tensor))]
            )
        else:
            state[name] = weights.get(name, weights["model.embed_tokens.weight"])
    return state


def quantization_config(layout: str, plain: list[str]) -> dict[str, Any]:
    fp4 = dict(num_bits=4, type="float", group_size=16, dynamic=False)
    group = dict(targets=["Linear"], weights=fp4, input_activations=fp4)
    kind = dict(quant_algo="NVFP4") if layout == "modelopt" else dict(format="nvfp4-pack-quantized")
    return dict(kind, quant_method=layout, config_groups=dict(group_0=group), ignore=plain)


def write_model(
    folder: Path, config: Any, weights: Weights, layout: str, pattern: str, input_scales: Weights
) -> Weights:
    """Write the checkpoint and return the weights as they decode from it."""
    tensors: Weights = {}
    plain: list[str] = []
    decoded = dict(weights)
    for name, weight in weights.items():
        stem = name.removesuffix(".weight")
        if not re.search(pattern, name) or "indexer" in name:
            tensors[name] = weight if "correction_bias" in name else weight.to(torch.bfloat16)
            plain += [stem] if weight.dim() == 2 else []
            continue
        packed, scales, tensor_scale = quantize(weight)
        decoded[name] = decode(packed, scales, tensor_scale)
        tensors[f"{stem}.weight_scale"] = scales
        if layout == "modelopt":
            parts = dict(weight=packed, weight_scale_2=tensor_scale, input_scale=input_scales[name])
        else:
            parts = dict(
                weight_packed=packed,
                weight_global_scale=1 / tensor_scale[None],
                input_global_scale=1 / input_scales[name][None],
            )
        tensors |= {f"{stem}.{leaf}": part for leaf, part in parts.items()}
    fields = config.to_dict() | dict(dtype="bfloat16")
    if (
        config.model_type == "glm_moe_dsa"
    ):  # as published: a draft layer, and a head_dim that isn't the rotary width
        fields |= dict(num_nextn_predict_layers=1, head_dim=config.qk_nope_head_dim)
        tensors[f"model.layers.{config.num_hidden_layers}.enorm.weight"] = torch.ones(
            config.hidden_size
        ).bfloat16()
    if any(name.endswith(".weight_scale") for name in tensors):
        fields["quantization_config"] = quantization_config(layout, plain)
    folder.mkdir(parents=True, exist_ok=True)
    shard = {name: f"model-{i % 2 + 1:05}-of-00002.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(shard.values()):
        save_file(
            {n: t.contiguous() for n, t in tensors.items() if shard[n] == file},
            folder / file,
            dict(format="pt"),
        )
    size = sum(t.nbytes for t in tensors.values())
    (folder / "model.safetensors.index.json").write_text(
        json.dumps(dict(metadata=dict(total_size=size), weight_map=shard))
    )
    (folder / "config.json").write_text(json.dumps(fields, indent=1))
    return decoded


def lora_key(name: str, side: str) -> str:
    return f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"


def write_adapter(folder: Path, weights: Weights, targets: list[str], rank: int) -> Weights:
    adapter = {}
    for name in targets:
        outputs, inputs = weights[name].shape
        adapter[lora_key(name, "A")] = bf16(torch.randn(rank, inputs) / inputs**0.5)
        adapter[lora_key(name, "B")] = bf16(torch.randn(outputs, rank) * 0.04)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: v.bfloat16() for k, v in adapter.items()}, folder / "adapter_model.safetensors", dict(format="pt")
    )
    modules = sorted({name.split(".")[-2] for name in targets})
    (folder / "adapter_config.json").write_text(
        json.dumps(
            dict(
                peft_type="LORA",
                task_type="CAUSAL_LM",
                r=rank,
                lora_alpha=LORA_SCALE * rank,
                target_modules=modules,
            ),
            indent=1,
        )
    )
    return {key: value.requires_grad_() for key, value in adapter.items()}


def score(model: Any, state: Weights, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Log-prob of each token given those before it, and that distribution's entropy; 0 at the first."""
    ids = torch.tensor([tokens])
    logits = torch.func.functional_call(model, state, (ids,), dict(use_cache=False), tie_weights=False).logits
    logp = logits[0, :-1].float().log_softmax(-1)
    chosen, entropy = logp.gather(1, ids[0, 1:, None])[:, 0], -(logp.exp() * logp).sum(-1)
    return torch.nn.functional.pad(chosen, (1, 0)), torch.nn.functional.pad(entropy, (1, 0))


def sequences(vocab: int) -> Iterator[dict[str, Any]]:
    """Ragged lengths; the last three share a prompt, as a GRPO group does."""

    def draw(count: int) -> list[int]:
        return list(torch.randint(2, vocab, (count,)).tolist())

    prompt = draw(40)
    for tokens, start in (
        (draw(2), 1),
        (draw(19), 1),
        (draw(131), 50),
        *((prompt + draw(n), 40) for n in (1, 9, 30)),
    ):
        yield dict(
            tokens=tokens,
            mask=[int(i >= start) for i in range(len(tokens))],
            weight=torch.randn(len(tokens)).tolist(),
        )


class Replay:
    """Hooks a sigmoid router in each layer: records its own picks, and puts given ones in their place."""

    def __init__(self, model: Any) -> None:
        self.config = model.config
        self.routes: list[list[list[int]] | bool] = []  # [token][layer][pick]; False leaves a token alone
        self.own: dict[int, Tensor] = {}
        for layer, block in enumerate(model.model.layers):
            if hasattr(block.mlp, "gate"):
                block.mlp.gate.register_forward_hook(partial(self.route, layer))

    def route(self, layer: int, router: Any, _: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, picks = output
        merits = (logits.sigmoid() + router.e_score_correction_bias).gather(1, picks)
        self.own[layer] = picks.gather(1, merits.argsort(descending=True))
        for token, route in enumerate(self.routes):
            if isinstance(route, list):
                picks = picks.index_put((torch.tensor(token),), torch.tensor(route[layer]))
        scores = logits.sigmoid().gather(1, picks)
        return logits, router.routed_scaling_factor * scores / scores.sum(-1, keepdim=True), picks

    def own_routes(self) -> list[list[list[int]]]:
        """Those of the latest forward pass, best first, with zeros in the dense layers."""
        zeros = torch.zeros_like(next(iter(self.own.values())))
        layers = [self.own.get(layer, zeros) for layer in range(self.config.num_hidden_layers)]
        return list(torch.stack(layers, 1).tolist())

    def draw(self, batch: list[dict[str, Any]]) -> None:
        """Random routes for most tokens. The last two sequences' routes part before their tokens do."""
        shape = self.config.num_hidden_layers, self.config.n_routed_experts
        for item in batch[1:]:
            drawn = torch.rand(len(item["tokens"]), *shape).argsort()[..., : self.config.num_experts_per_tok]
            item["routes"] = [i % 7 != 3 and route for i, route in enumerate(drawn.tolist())]
        batch[-1]["routes"][:25] = batch[-2]["routes"][:25]
        del batch[-3]["routes"]


def flat(rows: Iterable[Tensor]) -> Tensor:
    return torch.cat([row.detach().flatten() for row in rows])


def logp_error(a: Scores, b: Scores) -> Tensor:
    return (flat(logp for logp, _ in a) - flat(logp for logp, _ in b)).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=JSON")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument(
        "--everything", action="store_true", help="quantize and adapt attention and MLPs alike"
    )
    parser.add_argument("--layout", choices=["modelopt", "compressed-tensors"], default="modelopt")
    parser.add_argument("--replay", action="store_true", help="give glm_moe_dsa's sequences routes to replay")
    parser.add_argument(
        "--w4a4", choices=["checkpoint", "dynamic"], help="quantize inputs too, under these scales"
    )
    args = parser.parse_args()
    fields, quantized, adapted = FAMILIES[args.family]
    if args.everything:
        quantized = adapted = EVERY_PROJECTION
    overrides = {key: json.loads(value) for key, value in (item.split("=", 1) for item in args.set)}
    config = AutoConfig.for_model(args.family, **(COMMON | fields | overrides))
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    config.architectures = [type(model).__name__]
    for module in model.modules():  # MLA's inner norms follow rms_norm_eps, as they do in vLLM
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = config.rms_norm_eps
    torch.manual_seed(args.seed)
    drawn = random_weights(model)
    # They differ, so that another matrix's would show, and the smallest make some blocks saturate.
    input_scales = {name: torch.tensor(0.001 * (1 + i * 5 % 7 * 0.7)) for i, name in enumerate(drawn)}
    weights = write_model(args.out / "model", config, drawn, args.layout, quantized, input_scales)
    if args.w4a4:
        from w4a4 import quantize_inputs  # it needs ModelOpt

        nvfp4 = {name: weight for name, weight in weights.items() if weight is not drawn[name]}
        quantize_inputs(model, nvfp4, input_scales if args.w4a4 == "checkpoint" else None)
    targets = [name for name in weights if re.search(adapted, name) and "indexer" not in name]
    adapter = write_adapter(args.out / "adapter", weights, targets, args.rank)
    batch = list(sequences(config.vocab_size))
    replay = Replay(model) if args.replay else None
    if replay:
        replay.draw(batch)

    def score_replayed(state: Weights, item: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if not replay:
            return score(model, state, item["tokens"])
        score(model, state, item["tokens"])
        item.setdefault("own_routes", replay.own_routes())
        replay.routes = item.get("routes", [])
        scores = score(model, state, item["tokens"])
        replay.routes = []
        return scores

    def run(dtype: torch.dtype) -> tuple[Scores, float, Weights]:
        """Scores, loss and gradients with the adapter applied."""
        adapted_weights = {
            n: weights[n] + LORA_SCALE * adapter[lora_key(n, "B")] @ adapter[lora_key(n, "A")]
            for n in targets
        }
        state = fused(weights | adapted_weights, model)
        state = {n: t if "correction_bias" in n else t.to(dtype) for n, t in state.items()}
        scores = [score_replayed(state, item) for item in batch]
        loss = torch.stack(
            [
                (
                    torch.tensor(item["mask"])
                    * (torch.tensor(item["weight"]) * logp + ENTROPY_COEF * entropy)
                ).sum()
                for item, (logp, entropy) in zip(batch, scores, strict=True)
            ]
        ).sum()
        return (
            scores,
            loss.item(),
            dict(zip(adapter, torch.autograd.grad(loss, list(adapter.values())), strict=True)),
        )

    scores, loss, grads = run(torch.float32)
    if logp_error(run(torch.float64)[0], scores).max() > 1e-4:
        raise SystemExit("this seed puts a top-k choice or a rounding on a tie: try another")
    rounded_scores, _, rounded_grads = run(torch.bfloat16)
    exact = flat(grads.values())
    bf16_error = dict(
        logp=logp_error(rounded_scores, scores).mean().item(),
        grad=((flat(rounded_grads.values()) - exact).norm() / exact.norm()).item(),
    )
    base = fused(weights, model)
    for item, (logp, entropy) in zip(batch, scores, strict=True):
        item |= dict(
            logp=logp.tolist(),
            entropy=entropy.tolist(),
            base_logp=score(model, base, item["tokens"])[0].tolist(),
        )
    save_file({key: value.contiguous() for key, value in grads.items()}, args.out / "grads.safetensors")
    load = dict(activations="nvfp4", input_scale=args.w4a4) if args.w4a4 else {}
    (args.out / "expected.json").write_text(
        json.dumps(dict(batch=batch, loss=loss, bf16_error=bf16_error, load=load))
    )


if __name__ == "__main__":
    main()

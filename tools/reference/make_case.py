"""Write a small checkpoint, an adapter, and the values that transformers computes for them.

OUT_DIR/model/             what save_pretrained wrote, in two shards and with some matrices quantized (no tokenizer)
OUT_DIR/adapter/           PEFT folder, one LoRA pair per module and per expert
OUT_DIR/expected.json      sequences with log-probs and entropies, with and without the adapter
OUT_DIR/grads.safetensors  gradient of  sum(mask * (weight * logp + 0.1 * entropy))

Reference arithmetic is float32 on the decoded weights. Needs torch and transformers 5.17 or later.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from formats import FORMATS, LAYOUTS, encode, encode_mxfp4, quantization_config
from routes import Picks, Replay, SameChoices
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Weights = dict[str, Tensor]
Scores = list[tuple[Tensor, Tensor]]

LORA_SCALE, ENTROPY_COEF = 2, 0.1
EXPERTS, NOTHING = r"\.experts\.\d+\.", r"$^"
MLP = r"\.mlp\..*(gate|up|down)_proj\.weight$"
EVERY_PROJECTION = r"^(?!.*(indexer|vision|visual)).*(_proj|_mqa|in_proj_[a-z]+)\.weight$"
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

MLA = {key: value for key, value in GLM.items() if not key.startswith("index")}
DEEPSEEK = MLA | dict(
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
GLM4 = dict(
    GQA,
    head_dim=128,
    n_routed_experts=16,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
    attention_bias=True,
    use_qk_norm=True,
    routed_scaling_factor=2.5,
)
GRANITE = dict(
    GQA,
    num_local_experts=16,
    num_experts_per_tok=4,
    embedding_multiplier=12.0,
    attention_multiplier=0.1,
    residual_multiplier=0.7,
    logits_scaling=0.6,
    tie_word_embeddings=True,
)
QWEN3_5 = dict(
    GQA,
    num_hidden_layers=4,
    head_dim=256,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
QWEN3_5_MOE = dict(
    QWEN3_5,
    num_experts=16,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=128,
)
GPT_OSS = dict(
    GQA,
    head_dim=64,
    num_local_experts=16,
    sliding_window=24,
    max_position_embeddings=131072,
    swiglu_limit=6.0,
)
QWEN3_5_VISION = dict(
    depth=1,
    hidden_size=8,
    intermediate_size=8,
    num_heads=1,
    patch_size=2,
    out_hidden_size=8,
    num_position_embeddings=4,
)
VISION = dict(
    model_type="clip_vision_model",
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    image_size=4,
    patch_size=2,
)

# family: (config fields, quantized weights, adapted weights)
FAMILIES: dict[str, tuple[dict[str, Any], str, str]] = {
    "glm_moe_dsa": (GLM, EXPERTS, MLP),
    "deepseek_v3": (DEEPSEEK, MLP, EVERY_PROJECTION),
    "qwen3_moe": (QWEN3_MOE, EVERY_PROJECTION, EVERY_PROJECTION),
    "qwen3": (dict(GQA, head_dim=128, tie_word_embeddings=True), EVERY_PROJECTION, MLP),
    "llama": (dict(GQA, head_dim=64, rope_parameters=LLAMA3_ROPE), NOTHING, EVERY_PROJECTION),
    "qwen2": (GQA, NOTHING, EVERY_PROJECTION),
    "granitemoe": (GRANITE, NOTHING, EVERY_PROJECTION),
    "glm4_moe": (GLM4, EXPERTS, EVERY_PROJECTION),
    "glm4_moe_lite": (MLA | dict(num_hidden_layers=3), NOTHING, EVERY_PROJECTION),
    "qwen3_5_text": (QWEN3_5, NOTHING, EVERY_PROJECTION),
    "qwen3_5_moe_text": (QWEN3_5_MOE, MLP, EVERY_PROJECTION),
    "gpt_oss": (GPT_OSS, NOTHING, EVERY_PROJECTION),
    "deepseek_v32": (DEEPSEEK | dict(index_topk=24, index_n_heads=32), EXPERTS, EVERY_PROJECTION),
}


def bf16(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16).float()


def rounded_to(dtype: torch.dtype, state: Weights) -> Weights:
    return {name: t if "correction_bias" in name else t.to(dtype) for name, t in state.items()}


def is_stack(name: str) -> bool:
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def expert_names(name: str, expert: int) -> list[str]:
    stem, _, leaf = name.rpartition(".")
    return [
        f"{stem}.{expert}.{p}.weight"
        for p in (("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,))
    ]


def unstacked(name: str, stack: Tensor, model: Any) -> Weights:
    """Each expert's [outputs, inputs]. gpt-oss has them transposed, with gate and up in turns."""
    weights: Weights = {}
    for expert, matrix in enumerate(stack):
        names = expert_names(name, expert)
        is_turned = model.config.model_type == "gpt_oss"
        parts = matrix.T.unflatten(0, (-1, len(names))).unbind(1) if is_turned else matrix.chunk(len(names))
        weights |= dict(zip(names, parts, strict=True))
    return weights


def random_weights(model: Any) -> Weights:
    """Weights under their on-disk names: one tensor per expert and projection."""
    shapes: dict[str, torch.Size] = {}
    for name, tensor in model.state_dict().items():
        parts = unstacked(name, tensor, model) if is_stack(name) else {name: tensor}
        shapes |= {key: part.shape for key, part in parts.items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape)
        if name.endswith("A_log"):  # from heads that forget at once to heads that remember a whole sequence
            weights[name] = bf16(torch.linspace(-7, 1.5, shape[0])[noise.argsort()])
        elif name.endswith("conv1d.weight"):
            weights[name] = bf16(0.5 * noise)
        elif name.endswith(
            "sinks"
        ):  # from those that take most of a head's attention to those that take little
            weights[name] = bf16(2 * noise + 1)
        elif name.endswith("gate_up_proj_bias"):
            # The clamp's gradient jumps at its limit, so a tenth of the columns lie well past it, and none near.
            weights[name] = bf16(0.3 * noise + 12 * noise.sign() * (noise.abs() > 1.65))
        elif name.endswith("_proj_bias"):
            weights[name] = bf16(0.3 * noise)
        elif len(shape) == 1:
            has_offset = model.config.model_type.startswith("qwen3_5") and "linear_attn" not in name
            weights[name] = bf16(0.1 * noise + ("bias" not in name and not has_offset))
        elif "embed_tokens" in name and not model.config.tie_word_embeddings:
            weights[name] = bf16(2 * noise)  # a strong residual stream keeps rounding from snowballing
        else:  # each tensor gets its own spread, so a scale taken from another expert shows
            weights[name] = bf16(noise * (0.6 + torch.rand(())) / shape[1] ** 0.5)
    return weights


def fused(weights: Weights, model: Any) -> Weights:
    """The same weights under the names that transformers uses in memory."""
    state = {}
    for name, tensor in model.state_dict().items():
        if is_stack(name):
            experts = [[weights[key] for key in expert_names(name, e)] for e in range(len(tensor))]
            is_turned = model.config.model_type == "gpt_oss"
            state[name] = torch.stack(
                [
                    torch.stack(parts, 1).flatten(0, 1).T if is_turned else torch.cat(parts)
                    for parts in experts
                ]
            )
        else:
            state[name] = weights[name if name in weights else "model.embed_tokens.weight"]
    return state


def saved_tensors(model: Any, weights: Weights) -> Weights:
    """The weights under the names and in the shapes that transformers gives them on disk."""
    model.load_state_dict(fused(weights, model))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    return {name: t if "correction_bias" in name else t.bfloat16() for name, t in saved.items()}


def write_model(
    folder: Path, model: Any, weights: Weights, layout: str, patterns: list[list[str]], input_scales: Weights
) -> Weights:
    """Write the checkpoint and return the weights as they decode from it. `patterns` has [format, expression]."""
    config, tensors, decoded = model.config, saved_tensors(model, weights), dict(weights)
    kinds: dict[str, str] = {}
    plain: list[str] = []
    for name, weight in weights.items():
        stem = name.removesuffix(".weight")
        kind = next((kind for kind, pattern in patterns if re.search(pattern, name)), None)
        if not kind:
            plain += [stem] if weight.dim() == 2 else []
            continue
        encoded = encode(weight, kind, layout, input_scales[name])
        kinds[stem], decoded[name] = kind, encoded.decoded
        del tensors[name]
        tensors |= {f"{stem}.{leaf}": part for leaf, part in encoded.parts.items()}
    for name in [name for name in tensors if layout == "mxfp4" and is_stack(name)]:
        encoded, kinds[name] = encode_mxfp4(tensors.pop(name)), "mxfp4"
        decoded |= unstacked(name, encoded.decoded, model)
        tensors |= {f"{name}_{leaf}": part for leaf, part in encoded.parts.items()}
    fields = config.to_dict() | dict(dtype="bfloat16")
    if (
        config.model_type == "glm_moe_dsa"
    ):  # as published: a draft layer, and a head_dim that isn't the rotary width
        fields |= dict(num_nextn_predict_layers=1, head_dim=config.qk_nope_head_dim)
        tensors[f"model.layers.{config.num_hidden_layers}.enorm.weight"] = torch.ones(
            config.hidden_size
        ).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    if layout == "modelopt-file":
        described = dict(quantization=quantization_config(layout, kinds, plain))
        (folder / "hf_quant_config.json").write_text(json.dumps(described, indent=1))
    elif kinds:
        fields["quantization_config"] = quantization_config(layout, kinds, plain)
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


def flat(rows: Iterable[Tensor]) -> Tensor:
    return torch.cat([row.detach().flatten() for row in rows])


def logp_error(a: Scores, b: Scores) -> Tensor:
    return (flat(logp for logp, _ in a) - flat(logp for logp, _ in b)).abs()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=JSON")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument(
        "--everything", action="store_true", help="quantize and adapt attention and MLPs alike"
    )
    parser.add_argument("--layout", choices=LAYOUTS, default="modelopt")
    parser.add_argument(
        "--store",
        action="append",
        nargs=2,
        metavar=("FORMAT", "REGEX"),
        help=f"in place of the family's choice; one of {FORMATS}",
    )
    parser.add_argument(
        "--wrapped", action="store_true", help="as the text model of its own wrapper, or of a LLaVA"
    )
    parser.add_argument("--replay", action="store_true", help="give glm_moe_dsa's sequences routes to replay")
    parser.add_argument(
        "--w4a4", choices=["checkpoint", "dynamic"], help="quantize inputs too, under these scales"
    )
    return parser.parse_args()


def build_model(family: str, fields: dict[str, Any], wrapped: bool) -> Any:
    config: Any = AutoConfig.for_model(family, **fields)
    if wrapped and family.startswith("qwen3_5"):
        config = AutoConfig.for_model(
            family.removesuffix("_text"), text_config=config.to_dict(), vision_config=QWEN3_5_VISION
        )
    elif wrapped:
        config = AutoConfig.for_model("llava", text_config=config, vision_config=VISION)
    model = (
        (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM)
        .from_config(config, attn_implementation="eager", experts_implementation="eager")
        .eval()
    )
    config.architectures = [type(model).__name__]
    for module in model.modules():  # MLA's inner norms follow rms_norm_eps, as they do in vLLM
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = fields["rms_norm_eps"]
    return model


def main() -> None:
    args = parse_arguments()
    fields, quantized, adapted = FAMILIES[args.family]
    if args.everything:
        quantized = adapted = EVERY_PROJECTION
    overrides = {key: json.loads(value) for key, value in (item.split("=", 1) for item in args.set)}
    model = build_model(args.family, COMMON | fields | overrides, args.wrapped)
    torch.manual_seed(args.seed)
    drawn = random_weights(model)
    # They differ, so that another matrix's would show, and the smallest make some blocks saturate.
    input_scales = {name: torch.tensor(0.001 * (1 + i * 5 % 7 * 0.7)) for i, name in enumerate(drawn)}
    weights = write_model(
        args.out / "model", model, drawn, args.layout, args.store or [["nvfp4", quantized]], input_scales
    )
    if args.w4a4:
        from w4a4 import quantize_inputs  # it needs ModelOpt

        nvfp4 = {name: weight for name, weight in weights.items() if weight is not drawn[name]}
        quantize_inputs(model, nvfp4, input_scales if args.w4a4 == "checkpoint" else None)
    targets = [name for name in weights if re.search(adapted, name)]
    adapter = write_adapter(args.out / "adapter", weights, targets, args.rank)
    batch = list(sequences(model.config.get_text_config().vocab_size))
    picks = Picks(model)
    replay = Replay(model) if args.replay else None
    if replay:
        replay.draw(batch)

    def score_replayed(state: Weights, item: dict[str, Any]) -> tuple[Tensor, Tensor]:
        scores = score(model, state, item["tokens"])
        if replay:
            item.setdefault("own_routes", replay.own_routes())
            replay.routes = item.get("routes", [])
            scores = score(model, state, item["tokens"])
            replay.routes = []
        if picks.latest:
            item.setdefault("picks", picks.routes())
        if any(keys.shape[0] > keys.shape[1] for keys in picks.keys.values()):
            item.setdefault("selections", picks.selections())
        return scores

    def with_adapter() -> Weights:
        adapted_weights = {
            n: weights[n] + LORA_SCALE * adapter[lora_key(n, "B")] @ adapter[lora_key(n, "A")]
            for n in targets
        }
        return fused(weights | adapted_weights, model)

    def run(dtype: torch.dtype, choices: SameChoices | None = None) -> tuple[Scores, float, Weights]:
        """Scores, loss and gradients with the adapter applied."""
        state = rounded_to(dtype, with_adapter())
        with choices or nullcontext():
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

    choices = SameChoices()
    scores, loss, grads = run(torch.float32, choices)
    if logp_error(run(torch.float64)[0], scores).max() > 1e-4:
        raise SystemExit("this seed puts a top-k choice or a rounding on a tie: try another")

    def rounding_errors(with_keys: bool) -> dict[str, Any]:
        """Those of bf16, with the choices that float32 made."""
        rounded_scores, _, rounded = run(torch.bfloat16, choices.again(with_keys))
        exact = flat(grads.values())
        return dict(
            forced_logp=logp_error(rounded_scores, scores).mean().item(),
            grad=((flat(rounded.values()) - exact).norm() / exact.norm()).item(),
            tensors=[float(f"{(rounded[key] - grads[key]).norm():.3g}") for key in sorted(grads)],
        )

    bf16_error = rounding_errors(False)
    # The check leaves near ties out, so a route that bf16 flips must not widen its bound.
    bf16_error["logp"] = bf16_error["forced_logp"]
    if any("selections" in item for item in batch):
        bf16_error["selected"] = rounding_errors(True)

    def near_ties(state: Weights, tokens: list[int]) -> list[int]:
        """The log-probs that follow a row whose experts rounding may change."""
        with SameChoices() as own:
            score(model, state, tokens)
        with own.again(True):
            score(model, rounded_to(torch.bfloat16, state), tokens)
        return [row + 1 for row in sorted(own.near_ties) if row + 1 < len(tokens)]

    base, tuned = fused(weights, model), with_adapter()
    for item, (logp, entropy) in zip(batch, scores, strict=True):
        item |= dict(
            logp=logp.tolist(),
            entropy=entropy.tolist(),
            base_logp=score(model, base, item["tokens"])[0].tolist(),
        )
        if "picks" in item:
            with torch.no_grad():
                item["near_ties"] = near_ties(tuned, item["tokens"])
                item["base_near_ties"] = near_ties(base, item["tokens"])
    save_file({key: value.contiguous() for key, value in grads.items()}, args.out / "grads.safetensors")
    load = dict(activations="nvfp4", input_scale=args.w4a4) if args.w4a4 else {}
    (args.out / "expected.json").write_text(
        json.dumps(dict(batch=batch, loss=loss, bf16_error=bf16_error, load=load))
    )


if __name__ == "__main__":
    main()

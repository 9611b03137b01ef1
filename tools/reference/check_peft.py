"""Send adapters to PEFT and back, and hold `qhost merge` against transformers, on the models in tests/cases.

e.g.  check_peft.py --keep tests/fixtures/peft

For an adapter that PEFT wrote it compares gradients too. With --keep it leaves the adapters that PEFT wrote,
and PEFT's log-probs for them, for the tests.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOKENS = [2 + i * i % 59 for i in range(20)]
MLP = ["gate_proj", "up_proj", "down_proj"]
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# name: (case, LoraConfig's fields)
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": (
        "llama",
        dict(
            target_modules=["q_proj", "o_proj", *MLP],
            use_rslora=True,
            rank_pattern={"layers.1.mlp.up_proj": 5, "up_proj": 1, r"^model\.layers\.0\..*\.[qo]_proj": 3},
            alpha_pattern={"o_proj": 7},
        ),
    ),
    "fused": (
        "glm_sharded",
        dict(
            target_modules=["kv_b_proj", "shared_experts.up_proj"],
            target_parameters=BOTH,
            rank_pattern={"experts.down_proj": 3},
            alpha_pattern={"gate_up_proj": 5},
        ),
    ),
    "converted": ("qwen3_moe", dict(target_modules=["v_proj", *MLP], use_rslora=True)),
    "gate_up_alone": ("qwen3_moe", dict(target_modules=[], target_parameters=BOTH[:1])),
    "down_alone": ("qwen3_moe", dict(target_modules=[], target_parameters=BOTH[1:])),
    "granite": (
        "granitemoe",
        dict(
            target_modules=["k_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    ),
    "gpt_oss": ("gpt_oss_bf16", dict(target_modules=["q_proj", "o_proj"], target_parameters=BOTH)),
    "wrapped": ("llava", dict(target_modules=r".*language_model.*\.(q|v|up)_proj")),
}
# These are checked, and not kept.
OTHERS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2": ("qwen2", dict(target_modules=["k_proj", "o_proj", *MLP])),
    "qwen3_5": ("qwen3_5", dict(target_modules="all-linear")),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        dict(target_modules=["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"], target_parameters=BOTH),
    ),
    **{
        case: (case, dict(target_modules=["o_proj"], target_parameters=BOTH))
        for case in ("glm4_moe", "glm4_moe_lite", "deepseek_v32", "glm_mixed")
    },
    "gpt_oss_mxfp4": ("gpt_oss", dict(target_modules=["v_proj"], target_parameters=BOTH)),
}
SCORE = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", from = "", to = "", tokens = "" }
local policy = q.load(cfg.model):lora { from = cfg.from }
print(json.encode(policy:score({ { tokens = json.decode(cfg.tokens) } })[1].logp))
policy:save(cfg.to .. "/fused", { layout = "fused", dtype = "f32" })
policy:save(cfg.to .. "/before", { dtype = "f32" })
policy:backward({ { tokens = json.decode(cfg.tokens) } }, function(t) return t.logp:sum() end)
policy:step { optimizer = "sgd", lr = 1, max_grad_norm = math.huge }
policy:save(cfg.to .. "/after", { dtype = "f32" })
"""


def load(folder: Path) -> Any:
    fields = json.loads((folder / "config.json").read_text())
    if "index_topk" in fields:  # each version of transformers has its own word for it, and refuses the others
        fields.pop("layer_types", None)
    is_wrapper = "text_config" in fields
    model, report = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(
        folder,
        config=AutoConfig.for_model(**fields),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    for module in model.modules():  # MLA's inner norms follow rms_norm_eps, as they do in vLLM
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
    return model.eval()


def log_probs(model: Any) -> torch.Tensor:
    ids = torch.tensor([TOKENS])
    logp: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
    return logp.gather(1, ids[0, 1:, None])[:, 0]


def score(model: Any) -> list[float]:
    return [0.0, *log_probs(model).tolist()]


def as_fused(gradients: dict[str, torch.Tensor], key: str, wrapper: Any) -> torch.Tensor:
    """PEFT's gradient for a layer's experts, from qhost's for each. PEFT's gate and up share one A."""
    path, _, side = key.replace(".base_layer", "").rpartition(".lora_")
    experts = sum(
        name.startswith(path) and name.endswith(f"down_proj.lora_{side}") for name in gradients
    ) or sum(name.startswith(path) and name.endswith(f"up_proj.lora_{side}") for name in gradients)
    leaves = MLP[2:] if wrapper.parameter_name == "down_proj" else MLP[:2]
    parts = [
        torch.stack([gradients[f"{path}.{e}.{leaf}.lora_{side}"] for e in range(experts)]) for leaf in leaves
    ]
    if side == "A.weight":
        return torch.stack(parts).sum(0).flatten(0, 1)
    is_concatenated = getattr(wrapper.get_base_layer(), "is_concatenated", True)
    joined = torch.cat(parts, 1) if is_concatenated else torch.stack(parts, 2).flatten(1, 2)
    return joined.permute(1, 2, 0).flatten(1)


def gradient_error(model: Any, scratch: Path) -> float:
    """The largest relative error of a tensor's gradient, in the step that SCORE took."""
    before, after = (load_file(scratch / name / "adapter_model.safetensors") for name in ("before", "after"))
    ours, errors = {key: before[key] - after[key] for key in before}, []
    log_probs(model).sum().backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            key, wrapper = name.replace(".default", ""), model.get_submodule(name.rpartition(".lora_")[0])
            got = ours[key] if key in ours else as_fused(ours, key, wrapper)
            errors.append(((got - parameter.grad).norm() / parameter.grad.norm()).item())
    return float(max(errors))


def distance(a: list[float], b: list[float]) -> float:
    return max(abs(x - y) for x, y in zip(a, b, strict=True))


class Check:
    def __init__(self, qhost: str, scratch: Path) -> None:
        self.qhost, self.scratch, self.passed = [qhost, "--device", "cpu"], scratch, True
        (scratch / "score.lua").write_text(SCORE)

    def merge(self, model: Path, adapter: Path) -> Path:
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        subprocess.run([*self.qhost, "merge", model, adapter, out, "--dtype", "f32"], check=True)
        return out

    def plain_base(self, case: Path) -> Path:
        """transformers reads no NVFP4, so this merges an adapter of zeros."""
        zeros = self.scratch / "zeros"
        code = f'require("qhost").load({json.dumps(str(case / "model"))}):lora({{rank = 1}}):save({json.dumps(str(zeros))})'
        subprocess.run([*self.qhost, "-e", code], check=True)
        return self.merge(case / "model", zeros)

    def round_trip(self, name: str, case: Path, adapter: Path, base: Path, theirs: Any) -> None:
        settings = [f"model={case}/model", f"from={adapter}", f"to={self.scratch}", f"tokens={TOKENS}"]
        ours = json.loads(subprocess.check_output([*self.qhost, self.scratch / "score.lua", *settings]))
        errors = dict(
            written=distance(ours, score(PeftModel.from_pretrained(load(base), self.scratch / "fused"))),
            merged=distance(ours, score(load(self.merge(case / "model", adapter)))),
        ) | (
            dict(read=distance(ours, score(theirs)), gradient=gradient_error(theirs, self.scratch))
            if theirs
            else {}
        )
        effect = distance(ours, score(load(base)))
        self.passed &= max(errors.values()) < 1e-4 and effect > 1e-2
        print(
            f"{name:16} the adapter moves log-probs by {effect:.2g}; errors:",
            *(f"{k} {v:.1e}" for k, v in errors.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--qhost", default="build/qhost")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--only", default="", help="the cases whose names start with this")
    args = parser.parse_args()
    adapters = {name: pair for name, pair in (ADAPTERS | OTHERS).items() if pair[0].startswith(args.only)}
    alone = {case for case in ("qwen3", "deepseek_v3") if case.startswith(args.only)}
    with tempfile.TemporaryDirectory() as folder:
        check, bases = Check(args.qhost, Path(folder)), {}
        for family in sorted(alone | {case for case, _ in adapters.values()}):
            case = Path("tests/cases", family)
            bases[family] = check.plain_base(case)
            check.round_trip(family, case, case / "adapter", bases[family], None)
        for name, (family, fields) in adapters.items():
            torch.manual_seed(0)
            model = get_peft_model(load(bases[family]), LoraConfig(r=2, lora_alpha=3, **fields))
            for key, parameter in model.named_parameters():
                if "lora_" in key:  # qhost computes with the adapter in bf16
                    parameter.data = (0.1 * torch.randn_like(parameter)).bfloat16().float()
            adapter = Path(folder, name)
            model.peft_config["default"].base_model_name_or_path = f"tests/cases/{family}/model"
            model.save_pretrained(adapter, save_embedding_layers=False)
            check.round_trip(name, Path("tests/cases", family), adapter, bases[family], model)
            if args.keep and name in ADAPTERS:
                shutil.copytree(
                    adapter, args.keep / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.md")
                )
                (args.keep / name / "expected.json").write_text(
                    json.dumps(dict(case=family, tokens=TOKENS, logp=score(model)))
                )
    raise SystemExit(not check.passed)


if __name__ == "__main__":
    main()

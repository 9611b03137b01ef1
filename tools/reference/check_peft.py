"""Send adapters to PEFT and back, and hold `qhost merge` against transformers, on the models in tests/cases.

e.g.  check_peft.py --keep tests/fixtures/peft

With --keep it leaves the adapters that PEFT wrote, and PEFT's log-probs for them, for the tests.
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
from transformers import AutoModelForCausalLM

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
}
SCORE = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", from = "", to = "", tokens = "" }
local policy = q.load(cfg.model):lora { from = cfg.from }
print(json.encode(policy:score({ { tokens = json.decode(cfg.tokens) } })[1].logp))
policy:save(cfg.to .. "/fused", { layout = "fused", dtype = "f32" })
"""


def load(folder: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    for module in model.modules():  # MLA's inner norms follow rms_norm_eps, as they do in vLLM
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model.eval()


def score(model: Any) -> list[float]:
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        logp = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
    return [0.0, *logp.gather(1, ids[0, 1:, None])[:, 0].tolist()]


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

    def round_trip(
        self, name: str, case: Path, adapter: Path, base: Path, wanted: list[float] | None
    ) -> None:
        settings = [f"model={case}/model", f"from={adapter}", f"to={self.scratch}", f"tokens={TOKENS}"]
        ours = json.loads(subprocess.check_output([*self.qhost, self.scratch / "score.lua", *settings]))
        errors = dict(
            written=distance(ours, score(PeftModel.from_pretrained(load(base), self.scratch / "fused"))),
            merged=distance(ours, score(load(self.merge(case / "model", adapter)))),
        ) | (dict(read=distance(ours, wanted)) if wanted else {})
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
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        check, bases = Check(args.qhost, Path(folder)), {}
        for family in ["llama", "qwen3", "glm_sharded", "qwen3_moe", "deepseek_v3"]:
            case = Path("tests/cases", family)
            bases[family] = check.plain_base(case)
            check.round_trip(family, case, case / "adapter", bases[family], None)
        for name, (family, fields) in ADAPTERS.items():
            torch.manual_seed(0)
            model = get_peft_model(load(bases[family]), LoraConfig(r=2, lora_alpha=3, **fields))
            for key, parameter in model.named_parameters():
                if "lora_" in key:  # qhost computes with the adapter in bf16
                    parameter.data = (0.1 * torch.randn_like(parameter)).bfloat16().float()
            adapter = Path(folder, name)
            model.peft_config["default"].base_model_name_or_path = f"tests/cases/{family}/model"
            model.save_pretrained(adapter, save_embedding_layers=False)
            check.round_trip(name, Path("tests/cases", family), adapter, bases[family], score(model))
            if args.keep:
                shutil.copytree(
                    adapter, args.keep / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.md")
                )
                (args.keep / name / "expected.json").write_text(
                    json.dumps(dict(case=family, tokens=TOKENS, logp=score(model)))
                )
    raise SystemExit(not check.passed)


if __name__ == "__main__":
    main()

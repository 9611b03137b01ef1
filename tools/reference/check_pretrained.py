"""Hold qhost against transformers and PEFT on a pretrained model.

Compares the token ids of a chat, the base's log-probs, and the log-probs with an adapter that qhost trained
for a few steps. It does so on the model as published, and on its NVFP4 quantization, decoded for transformers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from formats import decode
from make_case import fused
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

MESSAGES = [
    {
        "role": "user",
        "content": "Naïve question 🙂: what is 12 × 34?\n\n1. Show `x = 12*34` in Python.\n2. 谢谢!",
    },
    {"role": "assistant", "content": "12 × 34 = 408.\n\n```python\nx = 12 * 34\nprint(x)  # 408\n```"},
]

RECIPE = """
local q, json = require "qhost", require "qhost.json"
local cfg = q.config { model = "", folder = "" }
local model = q.load(cfg.model)
local chat = model.tokenizer:chat(json.read(cfg.folder .. "/messages.json"))
local policy = model:lora { rank = 4, alpha = 32, targets = "all" }
for _ = 1, 3 do
  policy:backward({ chat }, function(t) return -t.logp:sum() / t.total_tokens end)
  policy:step { lr = 1e-4 }
end
policy:save(cfg.folder .. "/adapter", { layout = "fused" })
json.write(cfg.folder .. "/result.json", {
  folder = model.folder, tokens = chat.tokens, base = model:score({ chat })[1].logp, adapted = policy:score({ chat })[1].logp,
})
"""


def log_probs(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens])
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def load_reference(published: str, folder: Path, dtype: torch.dtype) -> Any:
    """The published model, with whatever is NVFP4 in `folder` decoded into it."""
    model = AutoModelForCausalLM.from_pretrained(published, dtype=dtype).eval()
    tensors = {
        name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    decoded = {
        name: decode(codes, tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]).to(dtype)
        for name, codes in tensors.items()
        if f"{name}_scale" in tensors
    }
    if decoded:
        model.load_state_dict(fused(model.state_dict() | decoded, model))
    return model


def reference_scores(
    published: str, result: dict[str, Any], adapter: Path, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    model = load_reference(published, Path(result["folder"]), dtype)
    base = log_probs(model, result["tokens"])
    return dict(base=base, adapted=log_probs(PeftModel.from_pretrained(model, adapter), result["tokens"]))


def check(label: str, published: str, result: dict[str, Any], adapter: Path, device: str) -> bool:
    """The CPU must agree to 1e-3, and CUDA's mean error must be within twice that of transformers in bf16."""
    exact = reference_scores(published, result, adapter, torch.float32)
    rounded = reference_scores(published, result, adapter, torch.bfloat16) if device == "cuda" else None
    passed = True
    for name, expected in exact.items():
        errors = (torch.tensor(result[name][1:]) - expected).abs()
        error, bound = (
            (errors.mean(), 2 * (rounded[name] - expected).abs().mean()) if rounded else (errors.max(), 1e-3)
        )
        print(
            f"{label}, {name}: {'mean' if rounded else 'largest'} log-prob error {error:.2g}, bound {bound:.2g}"
        )
        passed &= bool(error <= bound)
    effect = (exact["adapted"] - exact["base"]).abs().mean()
    print(f"{label}: the adapter moves log-probs by {effect:.2g} on average")
    return passed and bool(effect > 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--qhost", default="build/qhost")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "check.lua").write_text(RECIPE)
        (folder / "messages.json").write_text(json.dumps(MESSAGES))
        subprocess.run([args.qhost, "quantize", args.model, folder / "nvfp4"], check=True)
        # AutoTokenizer may swap in a pre-tokenizer of its own; this class follows tokenizer.json.
        tokens = PreTrainedTokenizerFast.from_pretrained(args.model).apply_chat_template(
            MESSAGES, return_dict=False
        )
        passed = True
        for label, model in (("published", args.model), ("NVFP4", folder / "nvfp4")):
            command = [
                args.qhost,
                "--device",
                args.device,
                folder / "check.lua",
                f"model={model}",
                f"folder={folder}",
            ]
            subprocess.run(command, check=True)
            result = json.loads((folder / "result.json").read_text())
            print(f"{label}: {len(tokens)} token ids {'agree' if result['tokens'] == tokens else 'DIFFER'}")
            passed &= result["tokens"] == tokens and check(
                label, args.model, result, folder / "adapter", args.device
            )
    sys.exit(not passed)


if __name__ == "__main__":
    main()

"""Hold a qhost binary against a case from make_case.py: log-probs, entropies, samples and gradients.

e.g.  check_case.py tests/cases/llama --device cpu

The CPU must agree to 1e-3. On CUDA the bounds come from the errors that transformers itself makes in bf16 on the
same case: twice those for the log-probs and the whole gradient, and three times for each tensor's. Rounding flips
a router's near ties, which would hide a fault. So the rows that a case lists as such are left out of the mean
errors, and the gradient is taken with the reference's experts, and on one rank with its indexers' keys too. In
exact mode the sampler's gap must be 0. Needs only Python's standard library.
"""

import argparse
import json
import math
import struct
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

RECIPE = """
local q = require "qhost"
local results = assert(io.open(scratch .. "/results", "w"))
local function emit(name, values)
  for _, value in ipairs(values) do results:write(string.format("%s %.9g\\n", name, value)) end
end
local model = q.load(case .. "/model", load_options)
local policy = model:lora { from = case .. "/adapter" }
for _, s in ipairs(model:score(batch)) do emit("base_logp", s.logp) end
for _, s in ipairs(policy:score(batch)) do emit("logp", s.logp); emit("entropy", s.entropy) end
for _, s in ipairs(policy:sample({ batch[3].tokens }, { n = 3, max_tokens = 12, seed = 1 })[1]) do
  local scored = policy:score({ s })[1]
  for i = #batch[3].tokens + 1, #s.tokens do emit("gap", { s.sample_logp[i] - scored.logp[i] }) end
end
emit("exact", { model.exact and 1 or 0 })
for _, s in ipairs(batch) do s.routes = s.picks or s.routes end
local function train(sequences)
  for _, s in ipairs(policy:score(sequences)) do emit("forced_logp", s.logp) end
  policy:backward(sequences, function(t)
    return { policy = (t.weight * t.logp):sum(), entropy = 0.1 * t.entropy:sum() }
  end, backward_options)
end
if #selections == 0 then train(batch) end
for i, selection in ipairs(selections) do
  if selection then require("qhost.native.stand_in").force_selections(model._handle, unpack(selection)) end
  train { batch[i] }
end
policy:step { optimizer = "sgd", lr = 1, max_grad_norm = math.huge }
policy:save(scratch .. "/stepped", { dtype = "f32" })
results:close()
"""


def lua(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}={lua(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(lua, value)) + "}"
    if isinstance(value, bytes):
        return '"' + "".join(f"\\{byte}" for byte in value) + '"'
    return json.dumps(value, ensure_ascii=False)


def read_tensors(path: Path) -> dict[str, Sequence[float]]:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    tensors: dict[str, Sequence[float]] = {}
    for name, info in json.loads(data[8:start]).items():
        if name != "__metadata__":
            raw = data[start + info["data_offsets"][0] : start + info["data_offsets"][1]]
            if info["dtype"] == "BF16":
                raw = array("I", (half << 16 for half in array("H", raw))).tobytes()
            tensors[name] = array("f", raw)
    return tensors


def worst(values: Iterable[float]) -> float:
    return max(v if math.isfinite(v) else math.inf for v in values)


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def selection_table(item: dict[str, Any]) -> list[Any] | bool:
    """The arguments of force_selections, or False for a sequence that is too short to need a choice."""
    if "selections" not in item:
        return False
    rows, layers = len(item["tokens"]), len(item["picks"][0])
    top_k = max(int(masks[-1], 16).bit_count() for masks in item["selections"].values())
    table: list[int] = []
    for layer in range(layers):
        for mask in item["selections"].get(str(layer), ["0"] * rows):
            keys = [key for key in range(rows) if int(mask, 16) >> key & 1]
            table += keys + [0] * (top_k - len(keys))
    return [table, rows, top_k]


def run(
    command: list[str],
    case: Path,
    expected: dict[str, Any],
    backward_options: dict[str, Any],
    forced: set[str],
) -> tuple[dict[str, list[float]], dict[str, Sequence[float]]]:
    """Return the recipe's figures by name, and the adapter after one plain gradient step."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        inputs = [{k: item[k] for k in ("tokens", "mask", "weight")} for item in expected["batch"]]
        for sequence, item in zip(inputs, expected["batch"], strict=True):
            for key in item.keys() & {"routes", "picks"} & forced:
                sequence[key] = [r and array("H", chain(*r)).tobytes() for r in item[key]]
        selections = [selection_table(item) for item in expected["batch"] if "selections" in forced]
        given = [str(case), folder, expected.get("load", {}), backward_options, inputs, selections]
        (scratch / "check.lua").write_text(
            f"local case, scratch, load_options, backward_options, batch, selections = unpack({lua(given)}){RECIPE}"
        )
        if status := subprocess.run([*command, scratch / "check.lua"]).returncode:
            sys.exit(f"qhost exited with status {status}")
        figures: dict[str, list[float]] = {}
        for name, value in map(str.split, (scratch / "results").read_text().splitlines()):
            figures.setdefault(name, []).append(float(value))
        return figures, read_tensors(scratch / "stepped/adapter_model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", type=Path)
    parser.add_argument("--qhost", default="build/qhost")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--split",
        action="store_true",
        help="use small micro-batches, recomputation, and the reference's experts and keys",
    )
    parser.add_argument("--ranks", default="1")
    parser.add_argument("--parallel", default="tp=1")
    args = parser.parse_args()
    rounds = args.device == "cuda"
    options = dict(micro_batch_tokens=60, recompute=True) if args.split else {}
    expected = json.loads((args.case / "expected.json").read_text())
    bf16, forced = expected["bf16_error"], {"routes", "picks"} if rounds or args.split else {"routes"}
    if "picks" in forced and args.ranks == "1" and "selected" in bf16:
        bf16, forced = bf16 | bf16["selected"], forced | {"selections"}
    figures, after = run(
        [args.qhost, "--device", args.device, "--ranks", args.ranks, "--parallel", args.parallel],
        args.case.resolve(),
        expected,
        options,
        forced,
    )

    summary, bound = (mean, 2 * bf16["logp"]) if rounds else (worst, 1e-3)
    gaps = [abs(v) for v in figures["gap"]]
    rows = [("sampler_gap", worst(gaps), 0.0) if figures["exact"][0] else ("sampler_gap", mean(gaps), bound)]
    for name in ("base_logp", "logp", "entropy", "forced_logp"):
        want = [v for item in expected["batch"] for v in item[name.removeprefix("forced_")]]
        ties = {"base_logp": "base_near_ties", "forced_logp": None}.get(name, "near_ties") if rounds else None
        is_tie = [i in item.get(ties, []) for item in expected["batch"] for i in range(len(item["tokens"]))]
        error = summary(
            [abs(a - b) for a, b, tie in zip(figures[name], want, is_tie, strict=True) if not tie]
        )
        rows.append((name, error, 2 * bf16[name] if rounds and name == "forced_logp" else bound))
    before, grads = (
        read_tensors(args.case / "adapter/adapter_model.safetensors"),
        read_tensors(args.case / "grads.safetensors"),
    )
    if after.keys() != grads.keys():
        sys.exit(f"the saved adapter's keys differ, e.g. {min(after.keys() ^ grads.keys())}")
    errors = [
        math.hypot(*(b - a - g for b, a, g in zip(before[k], after[k], grads[k], strict=True)))
        for k in sorted(grads)
    ]
    norms = [math.hypot(*g) for _, g in sorted(grads.items())]
    rows.append(("grad", math.hypot(*errors) / math.hypot(*norms), 2 * bf16["grad"] if rounds else 1e-3))
    if rounds:  # a small tensor's own error may be low by chance, so it is at least the whole gradient's
        scales = [max(own, bf16["grad"] * n, 1e-6) for own, n in zip(bf16["tensors"], norms, strict=True)]
        rows.append(("worst_tensor_over_bf16", worst(e / s for e, s in zip(errors, scales, strict=True)), 3))
    else:
        rows.append(
            ("worst_tensor_grad", worst(e / (n + 1e-3) for e, n in zip(errors, norms, strict=True)), 1e-2)
        )
    print(
        ", ".join(
            f"{name} {value:.2g}" + ("" if value <= limit else f" OVER {limit:.2g}")
            for name, value, limit in rows
        )
    )
    sys.exit(any(not value <= limit for _, value, limit in rows))


if __name__ == "__main__":
    main()

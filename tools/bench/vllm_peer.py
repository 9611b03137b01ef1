"""Times vLLM's decoding on seeded weights: vllm_peer.py CONFIG_FOLDER SHAPES RANK FORMATS WORK_FOLDER

FORMATS is "published", for the config's own, or "experts": routed experts in NVFP4, and all else in bf16. The cache
is bf16, and a RANK of 0 means no LoRA. For each shape, PROMPTSxSAMPLESxPROMPT_TOKENS, and each routing,
WORK_FOLDER/steps.json gets a step's `seconds` and `experts_hit`. It is saved after every figure.
"""

import gc
import json
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from turns import starting, timed, untimed
from vllm import LLM, SamplingParams
from vllm.config import ModelConfig
from vllm.lora import lora_model, model_manager
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

FEW_STEPS, MANY_STEPS = 9, 41  # as in `qhost plan --rehearse`
LEAST_REPEATS, LEAST_SECONDS = 2, 1.5  # of a shape's timing
COUNTING_SECONDS = 45  # at most
# Of the embeddings, by routing. Seeded layers make a prompt's samples alike, so they share their experts. Where
# each token's own embedding outweighs the layers, the routes are as even as qhost's drawn ones.
SPREADS = {"seeded": 1, "even": 64}
CACHE_BYTES, HYBRID_CACHE_BYTES = 9 << 30, 14 << 30
CODE_RMS = 2.926  # of the sixteen E2M1 values
Config = dict[str, Any]
lora_model.PIN_MEMORY = model_manager.PIN_MEMORY = False  # or loading pins each expert's factors in turn


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    """The spreads of qhost's seeded weights. vLLM's own dummy weights are tiny, and equal in every layer."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            tensor, stem = parameter.data, name.rpartition("_scale")[0]
            if tensor.dtype == torch.uint8:
                tensor.random_(0, 256)
            elif name.endswith("weight_scale_2"):
                tensor.fill_(1 / (256 * CODE_RMS * (2 * parameters[stem].shape[-1]) ** 0.5))
            elif name.endswith("weight_scale"):
                weight = parameters[stem]
                tensor.copy_(torch.tensor(256.0 if weight.dtype == torch.uint8 else weight.shape[1] ** -0.5))
            elif tensor.dtype == torch.float8_e4m3fn:
                tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))
            elif tensor.dim() > 1 and not name.endswith("scale"):
                tensor.normal_(std=1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
            elif name.endswith("A_log"):
                tensor.fill_(-3)  # a state lasts some 30 tokens
            else:  # Qwen3.5's norms add 1 to their weights, but for DeltaNet's own
                adds_one = is_hybrid(model_config.hf_config.to_dict()) and name.endswith("norm.weight")
                tensor.fill_("bias" not in name and (not adds_one or "linear_attn" in name))


def is_hybrid(config: Config) -> bool:
    return "linear_attention" in (config.get("layer_types") or [])


def write_config(source: Path, folder: Path, formats: str) -> Config:
    config: Config = json.loads((source / "config.json").read_text())
    quantization = config.get("quantization_config")
    if "text_config" in config:  # Qwen3.5's wrapper
        config = config["text_config"] | dict(architectures=["Qwen3_5MoeForCausalLM"], dtype="bfloat16")
    if formats == "experts":
        plain = ["lm_head", "*embed_tokens", "*_attn*", "*mlp.gate", "*shared_expert*"]
        plain += [f"model.layers.{layer}.*" for layer in range(config.get("first_k_dense_replace", 0))]
        fp4 = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": False}
        groups = {"group_0": {"targets": ["Linear"], "weights": fp4, "input_activations": fp4}}
        quantization = dict(quant_method="modelopt", quant_algo="NVFP4", config_groups=groups, ignore=plain)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return config


def expert_count(config: Config) -> int:
    return int(config.get("num_experts") or config["n_routed_experts"])


def write_adapter(config: Config, folder: Path, rank: int) -> None:
    """A small update on every MLP, with a pair of factors for each expert."""
    hidden, widths = config["hidden_size"], {}
    for layer in range(config["num_hidden_layers"]):
        mlp = f"base_model.model.model.layers.{layer}.mlp"
        if layer < config.get("first_k_dense_replace", 0):
            widths[mlp] = config["intermediate_size"]
            continue
        widths |= {f"{mlp}.experts.{i}": config["moe_intermediate_size"] for i in range(expert_count(config))}
        if shared := config.get("n_shared_experts"):
            widths[f"{mlp}.shared_experts"] = shared * config["moe_intermediate_size"]
        if shared := config.get("shared_expert_intermediate_size"):
            widths[f"{mlp}.shared_expert"] = shared
    noise, tensors = (0.01 * torch.randn(1 << 22)).bfloat16(), {}
    for mlp, width in widths.items():
        for leaf, inputs, outputs in ("gate", hidden, width), ("up", hidden, width), ("down", width, hidden):
            for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = noise.narrow(0, random.randrange(1 << 21), shape[0] * shape[1])
                tensors[f"{mlp}.{leaf}_proj.lora_{side}.weight"] = values.view(shape).clone()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = dict(
        peft_type="LORA", r=rank, lora_alpha=rank, target_modules=["gate_proj", "up_proj", "down_proj"]
    )
    (folder / "adapter_config.json").write_text(json.dumps(fields))


class Engine:
    def __init__(self, source: Path, folder: Path, shapes: list[list[int]], rank: int, formats: str) -> None:
        self.config, self.lora, self.spread = write_config(source, folder, formats), None, SPREADS["seeded"]
        batches = sorted({prompts * samples for prompts, samples, _ in shapes})
        options: Config = dict(
            load_format="seeded",
            worker_extension_cls="vllm_probe.Probe",
            skip_tokenizer_init=True,
            max_model_len=max(length for _, _, length in shapes) + 256,
            max_num_seqs=batches[-1],
            kv_cache_memory_bytes=CACHE_BYTES,
            gpu_memory_utilization=0.05,  # only checked against what is free, once the cache has a size
            compilation_config={"cudagraph_capture_sizes": sorted({1, *batches, 512})},
        )
        if is_hybrid(self.config):
            options |= dict(
                kv_cache_memory_bytes=HYBRID_CACHE_BYTES,
                mamba_ssm_cache_dtype="float32",  # as qhost's
                enable_prefix_caching=False,  # its pages are longer than these prompts
                # These three start sooner than the defaults, which compile for longer.
                gdn_prefill_backend="triton",
                kernel_config={"linear_backend_per_quant": {"nvfp4_w4a4": "marlin"}},
                compilation_config={"cudagraph_capture_sizes": batches, "cudagraph_mode": "FULL_DECODE_ONLY"},
            )
        if rank:
            write_adapter(self.config, folder / "adapter", rank)
            self.lora = LoRARequest("adapter", 1, str(folder / "adapter"))
            targets = ["experts", "gate_up_proj", "down_proj"]  # or attention would run an empty LoRA too
            options |= dict(enable_lora=True, max_lora_rank=rank, lora_target_modules=targets)
        self.llm = LLM(str(folder), **options)
        for count, samples, length in shapes:  # loads the adapter, and compiles
            self.seconds(self.prompts(count, length), samples, FEW_STEPS)

    def prompts(self, count: int, length: int) -> list[Any]:
        ids = range(2, self.config["vocab_size"])
        return [{"prompt_token_ids": random.choices(ids, k=length)} for _ in range(count)]

    def seconds(self, prompts: list[Any], samples: int, steps: int) -> float:
        options = SamplingParams(
            n=samples,
            max_tokens=steps,
            temperature=1,
            logprobs=0,
            flat_logprobs=True,
            ignore_eos=True,
            detokenize=False,
        )
        self.llm.sleep(level=0)  # so that all start in one step, and not in a number that varies
        self.llm.enqueue(prompts, options, lora_request=self.lora, use_tqdm=False)
        start = time.perf_counter()
        self.llm.wake_up(tags=["scheduling"])
        results = self.llm.wait_for_completion(use_tqdm=False)
        seconds = time.perf_counter() - start
        if not math.isfinite(logp := results[0].outputs[0].cumulative_logprob):
            raise RuntimeError(f"the seeded model's log-prob is {logp}, so its routes mean nothing")
        return seconds

    def cached_prompts(self, count: int, length: int) -> list[Any]:
        prompts = self.prompts(count, length)
        self.seconds(prompts, 1, 1)
        return prompts

    def route(self, routing: str) -> None:
        self.llm.collective_rpc("scale_embeddings", args=(SPREADS[routing] / self.spread,))
        self.spread = SPREADS[routing]

    def step_seconds(self, count: int, samples: int, length: int) -> float:
        """What one more token adds. The fastest runs count, since a kernel may compile during any."""
        prompts, few, many = self.cached_prompts(count, length), list[float](), list[float]()
        while len(few) < LEAST_REPEATS or len(few) * (min(few) + min(many)) < LEAST_SECONDS:
            few.append(self.seconds(prompts, samples, FEW_STEPS))
            many.append(self.seconds(prompts, samples, MANY_STEPS))
        steps = MANY_STEPS - FEW_STEPS
        each = ", ".join(f"{1e3 * (long - short) / steps:.2f}" for short, long in zip(few, many, strict=True))
        lora = "with" if self.lora else "without"
        print(f"vLLM {lora} a LoRA, spread {self.spread}, {count}x{samples}x{length}: {each} ms", flush=True)
        return (min(many) - min(few)) / steps

    def experts_hit(self, count: int, samples: int, length: int) -> float:
        """By a layer in a step. Nothing can be timed after this."""
        prompts = self.cached_prompts(count, length)
        self.llm.collective_rpc("watch_routes", args=(count * samples,))
        self.seconds(prompts, samples, FEW_STEPS)
        return float(self.llm.collective_rpc("experts_hit")[0])


def main() -> None:
    source, names, rank, formats, work = sys.argv[1:]
    shapes = {name: [int(size) for size in name.split("x")] for name in names.split(",")}
    random.seed(1)
    with starting():
        engine = Engine(Path(source), Path(work), list(shapes.values()), int(rank), formats)
        gc.freeze()  # or a collection now and then lands in a timed run
    results: Config = {name: {} for name in shapes}

    def measure(key: str, figure: Callable[..., float]) -> None:
        for routing in SPREADS:
            engine.route(routing)
            for name, shape in shapes.items():
                value = figure(*shape)
                results[name].setdefault(routing, {})[key] = value
                Path(work, "steps.json").write_text(json.dumps(results))

    with timed():
        measure("seconds", engine.step_seconds)
    with untimed(COUNTING_SECONDS):
        measure("experts_hit", engine.experts_hit)


if __name__ == "__main__":
    main()

"""TRL's GRPOTrainer on the job that grpo.py has written, in bf16: trl_peer.py JOB.json SAMPLER METRICS.jsonl

A step is a batch of samples and all the updates on it. Each appends a line to METRICS.jsonl.
"""

import json
import random
import re
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from timing import wait
from turns import starting, timed

CACHE_BYTES = 12 << 30


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """By the last number, which takes no time to speak of."""

    def last_number(text: str) -> list[str]:
        return re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))[-1:]

    pairs = zip(completions, answer, strict=True)
    return [float(last_number(turns[0]["content"]) == last_number(worked)) for turns, worked in pairs]


def noise(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


class TimedTrainer(trl.GRPOTrainer):
    def _generate(self, *arguments: Any, **named: Any) -> Any:
        """With vLLM, this includes sending it the new weights."""
        wait()
        start = time.perf_counter()
        generated = super()._generate(*arguments, **named)
        wait()
        self.sampling = time.perf_counter() - start
        self.prompt_tokens, self.tokens = (sum(map(len, lists)) for lists in generated[:2])
        print(f"TRL sampled {self.tokens} tokens in {self.sampling:.2f} s", flush=True)
        return generated


class Clock(transformers.TrainerCallback):
    def __init__(self, trainer: TimedTrainer, job: SimpleNamespace, metrics: Path, turn: ExitStack) -> None:
        self.trainer, self.job, self.metrics, self.turn = trainer, job, metrics, turn
        packages = ["trl", "transformers", "peft", "torch", *(["vllm"] if trainer.use_vllm else [])]
        self.versions = ", ".join(f"{name} {version(name)}" for name in packages)

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == self.job.minibatches:  # the first step has warmed up
            torch.cuda.empty_cache()
            self.turn.close()
            self.turn.enter_context(timed())
        if state.global_step % self.job.minibatches == 0:
            self.start = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        step, updates = divmod(state.global_step, self.job.minibatches)
        if updates:
            return
        wait()
        seconds, trainer, job = time.perf_counter() - self.start, self.trainer, self.job
        line = {"seconds": seconds, "phase_seconds": {"sampling": trainer.sampling}, "tokens": trainer.tokens}
        with self.metrics.open("a") as file:
            print(json.dumps(line | {"versions": self.versions}), file=file)
        questions = job.questions[(step - 1) * job.groups : step * job.groups]
        expected = job.group_size * sum(question["tokens"] for question in questions)
        print(f"TRL's prompts had {trainer.prompt_tokens} tokens, and qhost's {expected}", flush=True)


def make_config(job: SimpleNamespace, sampler: str, folder: Path) -> Any:
    samples = job.groups * job.group_size
    return trl.GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "bfloat16"},
        max_steps=job.steps * job.minibatches,
        shuffle_dataset=False,
        num_generations=job.group_size,
        generation_batch_size=samples,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=samples // job.minibatches // job.micro_batch,
        max_completion_length=job.max_tokens,
        epsilon_high=job.clip_high,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        adam_beta2=job.adam_beta2,
        router_aux_loss_coef=0,
        gradient_checkpointing=job.checkpointing,
        pad_to_multiple_of=None,  # which only cuDNN's attention needs
        use_vllm=sampler == "vllm",
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.05,  # only checked against what is free, once the cache has a size
        vllm_max_model_length=max(question["tokens"] for question in job.questions) + job.max_tokens + 64,
        use_cpu=job.device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main() -> None:
    job_file, sampler, metrics = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    job = SimpleNamespace(**json.loads(job_file.read_text()))
    if job.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    # Two defaults that are slow at this size. cuDNN's attention makes a plan for each new length. And `generate`
    # decodes with batched_mm, which copies an expert's weights for every row that picks it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.GenerationMixin._optimize_model_for_decode = lambda _: nullcontext()
    if sampler == "vllm":  # it would size its cache by the free memory, which other peers change meanwhile
        from trl.generation import vllm_generation

        vllm_generation.LLM = partial(vllm_generation.LLM, kv_cache_memory_bytes=CACHE_BYTES)

    system = {"role": "system", "content": job.system}
    records = [
        {"prompt": [system, {"role": "user", "content": each["question"]}], "answer": each["answer"]}
        for each in job.questions
    ]
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    with ExitStack() as turn:
        turn.enter_context(starting())
        trainer = TimedTrainer(
            job.model,
            [correct, noise],
            make_config(job, sampler, job_file.with_name(sampler)),
            train_dataset=datasets.Dataset.from_list(records),
            peft_config=peft.LoraConfig(
                r=job.rank, lora_alpha=job.rank, target_modules=[], target_parameters=experts
            ),
        )
        trainer.add_callback(Clock(trainer, job, metrics, turn))
        trainer.train()


if __name__ == "__main__":
    main()

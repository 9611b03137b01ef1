"""TRL's GRPOTrainer on the job of recipes/gsm8k.lua, sampling with transformers' `generate`, in bf16.

    python3 tools/bench/trl_peer.py MODEL TRAIN.jsonl [--steps 2]

It prints a line of JSON after each step: a batch of samples and all the updates on it. One more step goes
first, with short completions, to warm up.
"""

import argparse
import json
import re
import tempfile
import time
from dataclasses import dataclass, fields
from typing import Any

import datasets
import pandas
import peft
import torch
import transformers
import trl
from timing import wait

SYSTEM = "Solve the problem step by step, and give the final answer in \\boxed{}."


@dataclass
class Job:
    """The recipe's settings, under its names. The samples are fewer and shorter, or a step takes minutes."""

    steps: int = 1
    rank: int = 16
    groups: int = 64
    group_size: int = 8
    max_tokens: int = 128
    minibatches: int = 4
    micro_batch: int = 64  # sequences; TRL needs to be told


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """By the last number, which takes no time to speak of."""

    def last_number(text: str) -> list[str]:
        return re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))[-1:]

    pairs = zip(completions, answer, strict=True)
    return [float(last_number(turns[0]["content"]) == last_number(worked)) for turns, worked in pairs]


class TimedTrainer(trl.GRPOTrainer):
    sampling_seconds = 0.0
    tokens = 0

    def _generate(self, *arguments: Any, **named: Any) -> Any:
        self.generation_config.max_new_tokens = self.args.max_completion_length if self.tokens else 4
        wait()
        start = time.perf_counter()
        generated = super()._generate(*arguments, **named)
        wait()
        self.sampling_seconds, self.tokens = time.perf_counter() - start, sum(map(len, generated[1]))
        print(f"sampled {self.tokens} tokens in {self.sampling_seconds:.1f} s", flush=True)
        return generated


class Clock(transformers.TrainerCallback):
    def __init__(self, trainer: TimedTrainer, updates: int) -> None:
        self.trainer, self.updates, self.start = trainer, updates, 0.0
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step % self.updates == 0:
            self.start = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step % self.updates == 0:
            wait()
            seconds, trainer = time.perf_counter() - self.start, self.trainer
            self.steps.append(
                {"seconds": seconds, "sampling": trainer.sampling_seconds, "tokens": trainer.tokens}
            )
            print(json.dumps(self.steps[-1]), flush=True)


def timed_steps(model: str, data: str, job: Job) -> list[dict[str, float]]:
    records = pandas.read_json(data, lines=True, dtype=False).to_dict("records")
    for record in records:
        record["prompt"] = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": record["question"]},
        ]
    samples, on_gpu = job.groups * job.group_size, torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "bfloat16"},
            max_steps=(1 + job.steps) * job.minibatches,
            num_generations=job.group_size,
            generation_batch_size=samples,
            per_device_train_batch_size=job.micro_batch,
            gradient_accumulation_steps=samples // job.minibatches // job.micro_batch,
            max_completion_length=job.max_tokens,
            epsilon_high=0.28,
            learning_rate=1e-4,
            router_aux_loss_coef=0,
            use_cpu=not on_gpu,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        trainer = TimedTrainer(
            model,
            correct,
            config,
            train_dataset=datasets.Dataset.from_list(records),
            peft_config=peft.LoraConfig(
                r=job.rank, lora_alpha=job.rank, target_modules=[], target_parameters=experts
            ),
        )
        clock = Clock(trainer, job.minibatches)
        trainer.add_callback(clock)
        trainer.train()
    return clock.steps[1:]


def versions() -> str:
    return ", ".join(
        f"{package.__name__} {package.__version__}" for package in (trl, transformers, peft, torch)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    for field in fields(Job):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    given = vars(parser.parse_args())
    print(versions(), flush=True)
    timed_steps(given.pop("model"), given.pop("data"), Job(**given))


if __name__ == "__main__":
    main()

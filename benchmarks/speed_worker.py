"""Train one trainer on one workload, and print its timings as JSON. `benchmarks.speed` starts this."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from grpokit import AnswerFormat
from grpokit.types import Tokenizer

PROMPTS, GROUP, RANK = 2, 8, 16
# New tokens at most, and completions a pass: about as many tokens a pass in both.
WORKLOADS = {"standard": {"tokens": 200, "batch": 8}, "long-prompt": {"tokens": 64, "batch": 2}}
LONG_PROMPT_TOKENS = 1000


def spread(completions: list[Any], **kwargs: Any) -> list[float]:
    """Return rewards that differ within every group, so that no trainer can skip work."""
    return [float(row % GROUP) for row in range(len(completions))]


def make_dataset(options: argparse.Namespace, tokenizer: Tokenizer) -> Any:
    from datasets import Dataset

    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    prompts = []
    for index in range(PROMPTS * options.steps):
        text = rows[index]["question"]
        if options.workload == "long-prompt":  # each prompt has worked problems of its own, so that none are shared
            solved = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows[100 + 20 * index :][:20])
            room = LONG_PROMPT_TOKENS - len(tokenizer(text + AnswerFormat().instruction)["input_ids"]) - 16
            text = tokenizer.decode(tokenizer(solved)["input_ids"][:room]) + f"\n\n{text}"
        prompts.append([{"role": "system", "content": AnswerFormat().instruction}, {"role": "user", "content": text}])
    return Dataset.from_dict({"prompt": prompts})


def shared_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "output_dir": options.folder,
        "num_generations": GROUP,
        "per_device_train_batch_size": options.batch,
        "gradient_accumulation_steps": PROMPTS * GROUP // options.batch,
        "max_completion_length": options.tokens,
        "max_steps": options.steps,
        "gradient_checkpointing": options.checkpointing,
        "learning_rate": 1e-5,
        "logging_steps": 1,
        "seed": options.seed,
    }


def grpokit_trainer(options: argparse.Namespace) -> Any:
    from conf_train import load_config
    from train_grpo import ModelTrainer

    keys = {"model_name": options.model, "train_data_path": options.data, "lora_rank": RANK, "max_prompt_length": 1100}
    keys |= {"warm_start": False, "validation_rows": 0} | getattr(options, "keys", {})
    recipe = ModelTrainer(load_config(**keys | shared_settings(options), trl_options={"shuffle_dataset": False}))
    model, tokenizer = recipe.load_model()

    def slow_spread(completions: list[Any], **kwargs: Any) -> list[float]:
        time.sleep(getattr(options, "wait", 0))
        return spread(completions)

    with mock.patch.object(recipe, "load_rewards", return_value=[slow_spread]):
        return recipe.make_trainer(model, tokenizer, make_dataset(options, tokenizer))


def peer_command(trainer: str) -> tuple[Path, dict[str, str]]:
    """Return the Python that has this trainer, and its environment variables."""
    needs_stack = trainer == "unsloth" and not find_spec("unsloth")  # with a GPU, set-up installs it here
    python = Path(sys.prefix).with_name(".venv-stack") / "bin/python" if needs_stack else Path(sys.executable)
    return python, os.environ | ({"PYTHONPATH": f"{sys.prefix}/peers/{trainer}"} if trainer.startswith("trl") else {})


def peer_model(trainer: str, name: str, dtype_name: str, mode: str, checkpointing: bool) -> tuple[Any, Tokenizer]:
    import torch

    dtype = getattr(torch, dtype_name)
    lora = {"r": RANK, "lora_alpha": 16, "target_modules": [f"{part}_proj" for part in "q k v o gate up down".split()]}
    if trainer == "unsloth":
        from unsloth import FastLanguageModel

        recomputing = {"use_gradient_checkpointing": checkpointing and "unsloth"}
        loading = {"dtype": dtype, "load_in_4bit": False, "fast_inference": mode == "vllm"}
        model, tokenizer = FastLanguageModel.from_pretrained(name, **loading, **recomputing)
        return FastLanguageModel.get_peft_model(model, **lora, **recomputing), tokenizer
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), LoraConfig(**lora))
    return model, AutoTokenizer.from_pretrained(name)


def peer_options(dtype: str, mode: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return TRL's options for this machine and type, and those for this way to sample."""
    import torch

    modes: dict[str, dict[str, Any]] = {
        "generate": {},
        "static": {"cache_implementation": "static"},
        "continuous": {"use_transformers_continuous_batching": True},
        "vllm": {"use_vllm": True},
    }
    hardware = {"use_cpu": not torch.cuda.is_available(), "bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    return hardware, modes[mode]


def stock_trainer(options: argparse.Namespace) -> Any:
    model, tokenizer = peer_model(options.trainer, options.model, options.dtype, options.mode, options.checkpointing)
    from trl import GRPOConfig, GRPOTrainer

    hardware, sampling = peer_options(options.dtype, options.mode)
    args = GRPOConfig(**shared_settings(options) | sampling | hardware, beta=0.0, shuffle_dataset=False, report_to=[])
    return GRPOTrainer(model, [spread], args, make_dataset(options, tokenizer), processing_class=tokenizer)


def measure(trainer: Any) -> dict[str, Any]:
    """Time each step, from its rollout to the end of the optimiser's update."""
    import torch
    from transformers import TrainerCallback

    seconds: dict[str, list[float]] = defaultdict(list)

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_method(owner: Any, name: str, phase: str) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = now()
            result = method(*args, **kwargs)
            seconds[phase].append(now() - started)
            return result

        setattr(owner, name, timed)

    class StepTimer(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = now()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds["step"].append(now() - self.started)

    if hasattr(trainer, "sampler"):
        time_method(trainer.sampler, "generate", "rollout")
        time_method(trainer.scorer, "work", "reward")
    else:
        time_method(trainer, "_generate", "rollout")
        time_method(trainer, "_calculate_rewards", "reward")
    trainer.add_callback(StepTimer())
    trainer.train()
    lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "loss" in entry]
    peak = (
        torch.cuda.max_memory_reserved()
        if torch.cuda.is_available()
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    tokens = [length * PROMPTS * GROUP for length in lengths]
    prompt_length = (trainer.state.num_input_tokens_seen - sum(tokens)) / (len(tokens) * PROMPTS * GROUP)
    longest = [entry["completions/max_length"] for entry in trainer.state.log_history if "loss" in entry]
    return {
        **seconds,
        "tokens": tokens,
        "longest": longest,
        "prompt_length": round(prompt_length),
        "peak_gb": peak / 1e9,
    }


def fastest_dtype() -> str:
    """Return the type in which a matrix product of training's size is fastest."""
    import torch

    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"

    def seconds(dtype: str) -> float:
        rows, weight = (torch.ones(size, 576, dtype=getattr(torch, dtype)) for size in (512, 1536))
        return min(timeit.repeat(lambda: rows @ weight.T, number=1, repeat=10))

    return min(("float32", "bfloat16"), key=seconds)


def rollout_seconds(trainer: Any) -> float:
    """Return the seconds for each token of one rollout, with no update."""
    prompts = [row["prompt"] for row in trainer.train_dataset.select(range(PROMPTS)) for _ in range(GROUP)]
    started = time.perf_counter()
    completion_ids = trainer._generate(prompts)[1]
    return (time.perf_counter() - started) / sum(map(len, completion_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", type=json.loads, help="a JSON object")
    with tempfile.TemporaryDirectory() as folder:
        options = argparse.Namespace(**parser.parse_args().options, folder=folder)
        options.data = Path(options.data)
        trainer = grpokit_trainer(options) if options.trainer == "grpokit" else stock_trainer(options)
        print("\n" + json.dumps({"seconds": rollout_seconds(trainer)} if options.trial else measure(trainer)))


if __name__ == "__main__":
    main()

"""Show how time and memory grow with the work, and that memory is flat over a long run. The model is tiny."""

import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from conf_train import load_config
from train_grpo import ModelTrainer

BASE = {"max_completion_length": 32, "num_generations": 8, "rows": 2_000}


def measure(folder: Path, sizes: dict[str, int]) -> dict[str, Any]:
    """Measure one run in a process of its own. Memory is what it takes beyond the libraries, in MB."""
    rows = (
        {"question": f"Ava has {n} apples and gets 7 more. How many?", "answer": n + 7}
        for n in range(sizes["problems"])
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys: dict[str, Any] = {"max_steps": 3} | {key: value for key, value in sizes.items() if key != "rows"}
    config = load_config(
        model_name=folder,
        backend="transformers",
        train_data_path=folder / "rows.jsonl",
        output_dir=folder / "run",
        overwrite=True,
        reward_funcs="benchmarks/speed_worker.py:spread",
        gradient_accumulation_steps=sizes["num_generations"] // 4,  # two groups a step
        **keys,
    )
    resident, steps, memory = psutil.Process().memory_info().rss, [], []

    def watch(metrics: dict[str, Any]) -> None:
        steps.append(metrics["step_time"])
        memory.append((psutil.Process().memory_info().rss - resident) / 1e6)

    started, recipe = time.perf_counter(), ModelTrainer(config)
    recipe.train(*recipe.load_model(), recipe.load_data(config.train_data_path), watch)
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident) / 1e6
    rest = time.perf_counter() - started - sum(steps)
    return {"step": median(steps), "rest": rest, "peak": peak, "memory": memory}


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grpokit.training.grpo", "grpokit.training.stages.run"])
    with tempfile.TemporaryDirectory() as temporary, context.Pool(1, maxtasksperchild=1) as pool:
        folder, tokenizer = Path(temporary), AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        shape = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        print("| ten times | seconds a step | seconds outside steps | peak MB |\n|---|---|---|---|")
        for key in ("nothing", *BASE):
            result = pool.apply(measure, (folder, BASE | ({key: 10 * BASE[key]} if key in BASE else {})))
            print(f"| {key} | {result['step']:.2f} | {result['rest']:.1f} | {result['peak']:.0f} |", flush=True)
        long = BASE | {"max_completion_length": 4, "num_generations": 4, "max_steps": 200}
        memory = pool.apply(measure, (folder, long))["memory"]
        print("\nMB in use at steps", ", ".join(f"{step}: {memory[step - 1]:.0f}" for step in (10, 60, 100, 150, 200)))


if __name__ == "__main__":
    main()

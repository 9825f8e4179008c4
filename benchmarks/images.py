"""Measure the images demo: its step beside stock TRL's, and its memory with ten times the rows.

With --shuffled RUN, score a finished run on its held-out rows after their pictures have changed places.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.speed_worker import GROUP, fastest_dtype, measure, spread
from conf_train import load_config
from examples.images.make_data import HELD_OUT, write_rows
from grpokit.cli.main import main as grpokit
from grpokit.data.images import open_image
from grpokit.models.source import read_tokenizer
from train_grpo import ModelTrainer

DEMO = "configs/grpo_images_demo.yaml"


def trainer_for(name: str, data: Path, steps: int) -> Any:
    keys = {"train_data_path": data, "eval_data_path": None, "output_dir": data.with_suffix(""), "max_steps": steps}
    config = load_config(DEMO, **keys, reward_funcs=[spread], ignore_checks="all")
    if name == "grpokit":
        recipe = ModelTrainer(config)
        train_set, _ = recipe.check(recipe.load_data(data))
        return recipe.make_trainer(*recipe.load_model(), train_set)

    import datasets
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText
    from trl import GRPOConfig, GRPOTrainer

    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    asked = [
        {"prompt": [{"role": "user", "content": row["question"]}], "image": open_image(str(data.parent / row["image"]))}
        for row in rows
    ]
    model = AutoModelForImageTextToText.from_pretrained(config.model_name, dtype=(dtype := fastest_dtype()))
    (processor := read_tokenizer(config)).tokenizer.padding_side = "left"
    batch = config.model_dump(
        include={"per_device_train_batch_size", "gradient_accumulation_steps", "max_completion_length"}
    )
    hardware = {"use_cpu": True, "bf16": dtype == "bfloat16", "gradient_checkpointing": False}
    args = GRPOConfig(
        config.output_dir, num_generations=GROUP, max_steps=steps, logging_steps=1, report_to=[], **batch | hardware
    )
    lora = LoraConfig(r=config.lora_rank, target_modules=r".*text_model.*_proj")
    return GRPOTrainer(
        model, [spread], args, datasets.Dataset.from_list(asked), processing_class=processor, peft_config=lora
    )


def measured(name: str, data: Path, steps: int) -> dict[str, Any]:
    env = os.environ | ({} if name == "grpokit" else {"PYTHONPATH": f"{sys.prefix}/peers/{name}"})
    command = [sys.executable, "-m", "benchmarks.images", "--worker", name, "--data", str(data), "--steps", str(steps)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def score_shuffled(run: str, folder: Path) -> None:
    file = write_rows(folder, "test", HELD_OUT)
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    pictures = random.Random(0).sample([row["image"] for row in rows], len(rows))
    lines = (json.dumps(row | {"image": picture}) + "\n" for row, picture in zip(rows, pictures, strict=True))
    file.write_text("".join(lines), encoding="utf-8")
    grpokit(
        ["eval", "--config", DEMO, "--eval_data_path", str(file), "--adapter", run, "--out", f"{folder}/scores.json"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--shuffled", metavar="RUN")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print("\n" + json.dumps(measure(trainer_for(options.worker, options.data, options.steps))))
        return
    with tempfile.TemporaryDirectory() as name:
        if options.shuffled:
            score_shuffled(options.shuffled, Path(name))
            return
        few, many = (write_rows(Path(name), str(count), count) for count in (48, 480))
        cases = [("grpokit", few), ("trl-1.14.2", few), ("grpokit", many)]
        ours, stock, larger = (measured(trainer, data, options.steps) for trainer, data in cases)
    step, theirs = fmean(ours["step"]), fmean(stock["step"])
    print(f"A step takes {step:.1f} s, and stock TRL's {theirs:.1f} s, which is {theirs / step:.1f} times as long.")
    print(f"Peak memory is {ours['peak_gb']:.2f} GB, and stock TRL's {stock['peak_gb']:.2f} GB.")
    print(f"Ten times the rows take {larger['peak_gb'] / ours['peak_gb']:.2f} times the memory.")


if __name__ == "__main__":
    main()

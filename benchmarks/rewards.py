"""What slow rewards add to a step: none, one and two async rewards that each wait a second, on a tiny random model."""

import asyncio
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import train_grpo
from conf_train import load_config

MODEL = "tests/released/v1/model"


def checksum(completion_ids: list[list[int]]) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


async def waits(completions: list[Any]) -> list[float]:
    await asyncio.sleep(1)
    return [0.0] * len(completions)


def step_seconds(waiting: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        keys: dict[str, Any] = {"model_name": MODEL, "train_data_path": "data/test.jsonl", "output_dir": folder}
        keys |= {"max_steps": 9, "max_completion_length": 8}
        train_grpo.main(load_config(**keys, reward_funcs=[checksum, *[waits] * waiting]))
        return median(json.loads(line)["step_time"] for line in Path(folder, "metrics.jsonl").read_text().splitlines())


def main() -> None:
    seconds = [step_seconds(waiting) for waiting in range(3)]
    for waiting, each in enumerate(seconds):
        print(f"{waiting} waiting rewards: {each:.2f} s a step, {each - seconds[0]:+.2f} s")


if __name__ == "__main__":
    main()

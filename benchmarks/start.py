"""Time a whole run of two steps on a tiny random model, with a few rows and with a million, and take its memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from grpokit.checks.random_model import write_random_model


def start_line(data: Path, count: int) -> str:
    """Describe a run on so many numbered copies of the questions in `data`, which is GSM8K's train.jsonl."""
    problems = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        with rows.open("w") as file:
            for number, problem in enumerate(islice(cycle(problems), count)):
                answer = problem["answer"].rpartition("#### ")[2]
                print(json.dumps({"question": f"{number}. {problem['question'][:200]}", "answer": answer}), file=file)
        keys = {"model_name": write_random_model(Path(folder, "model")), "train_data_path": rows, "max_steps": 2}
        keys |= {"output_dir": Path(folder, "run"), "max_completion_length": 64, "warm_start": "false"}
        started = time.perf_counter()
        run = subprocess.Popen([sys.executable, "-m", "grpokit", "train", *(f"--{key}={keys[key]}" for key in keys)])
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise RuntimeError(f"The run on {count:,} rows failed.")
    return f"Two steps on {count:,} rows: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


def start_lines(data: Path) -> list[str]:
    return [start_line(data, count) for count in (16, 1_000_000)]


if __name__ == "__main__":
    print(*start_lines(Path(sys.argv[1] if sys.argv[1:] else "../shared/data/gsm8k/train.jsonl")), sep="\n")

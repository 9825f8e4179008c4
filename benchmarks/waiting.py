"""What a step loses to a reward that waits, with and without `max_staleness`, and to a busy process beside it.

The workload is speed.py's standard one, with shorter completions. The first step of each run is left out.
"""

import argparse
import subprocess
import sys
from statistics import fmean
from typing import Any

from benchmarks.speed import run_worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="../shared/data/gsm8k/train.jsonl", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--steps", type=int, default=4)
    options = vars(parser.parse_args()) | {"workload": "standard", "batch": 8, "seed": 0, "mode": "generate"}
    options |= {"trial": False, "checkpointing": False}

    def step_seconds(**more: Any) -> float:
        return fmean((run_worker("grpokit", options | more) or sys.exit(1))["step"][1:])

    def show(case: str, seconds: float) -> None:
        print(f"| {case} | {seconds:.1f} | {seconds / alone:.2f} |", flush=True)

    print("| case | seconds a step | ratio |\n|---|---|---|")
    show("no wait, on an idle machine", alone := step_seconds())
    for staleness in (0, 1):
        waited = step_seconds(wait=alone / 2, keys={"max_staleness": staleness})
        show(f"a reward that waits half a step, with max_staleness {staleness}", waited)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            show("no wait, beside one busy process", step_seconds())
        finally:
            busy.kill()


if __name__ == "__main__":
    main()

"""Run the demo with several seeds, and print its held-out accuracy by operation and by wording, as Markdown."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

PARTS = ("add", "subtract", "multiply", "divide", "seen", "unseen")


def accuracies(scores: dict[str, Any]) -> list[float]:
    parts = [fmean(p["correct"] for p in scores["problems"] if part in p["columns"].values()) for part in PARTS]
    return [scores["accuracy"], scores["lenient_accuracy"], *parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", default=["3407", "1", "2"])
    print(f"| seed | seconds | accuracy | tags ignored | {' | '.join(PARTS)} |\n{'|---' * (len(PARTS) + 4)}|")
    for seed in parser.parse_args().seeds:
        run = Path(f"outputs/demo-seed-{seed}")
        flags = ["--config", "configs/demo.yaml", "--seed", seed, "--output_dir", str(run), "--overwrite"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "train_grpo.py", *flags], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - started
        before, after = (
            accuracies(json.loads((run / f"eval_{when}.json").read_text())) for when in ("before", "after")
        )
        changes = " | ".join(f"{100 * b:.1f} → {100 * a:.1f}" for b, a in zip(before, after, strict=True))
        print(f"| {seed} | {seconds:.0f} | {changes} |", flush=True)


if __name__ == "__main__":
    main()

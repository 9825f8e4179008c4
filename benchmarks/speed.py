"""Time grpokit against its peers, one after another on an idle machine, and print a Markdown table.

The standard workload: GSM8K, the format instruction as system prompt, 2 prompts x 8 completions a step,
at most 200 new tokens, LoRA rank 16 and beta 0. The long-prompt one has 1,000-token prompts and 64 new tokens.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed_worker import WORKLOADS

ROOT = Path(__file__).parents[1]
PEERS = ("trl-1.14.2", "trl-newest", "unsloth")
HEADER = (
    "| trainer | s a step (range) | rollout | reward | update | ms a token | peak GB "
    "| step ratio | rollout ratio | memory share |"
)


def run_worker(trainer: str, options: dict[str, Any]) -> dict[str, Any] | None:
    python = ROOT / ".venv-stack/bin/python" if trainer == "unsloth" else Path(sys.executable)
    if not python.exists():
        print("unsloth is left out: `make test-stack` installs it.", file=sys.stderr)
        return None
    env = os.environ | ({"PYTHONPATH": f"{sys.prefix}/peers/{trainer}"} if trainer.startswith("trl") else {})
    command = [str(python), "-m", "benchmarks.speed_worker", json.dumps(options | {"trainer": trainer})]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        print(f"{trainer} failed with status {done.returncode}:\n{done.stderr[-1000:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def table_row(name: str, result: dict[str, Any], ours: dict[str, Any]) -> str:
    """Ratios are per completion token: how many times faster grpokit is, and its memory as a share of this row's."""

    def per_token(run: dict[str, Any], phase: str) -> float:
        return sum(run[phase]) / sum(run["tokens"])

    step, rollout, reward = (sum(result[phase]) / len(result["step"]) for phase in ("step", "rollout", "reward"))
    cells = [
        name,
        f"{step:.1f} ({min(result['step']):.1f} to {max(result['step']):.1f})",
        f"{rollout:.1f}",
        f"{reward:.2f}",
        f"{step - rollout - reward:.1f}",
        f"{1000 * per_token(result, 'step'):.1f}",
        f"{result['peak_gb']:.1f}",
        *(f"{per_token(result, phase) / per_token(ours, phase):.1f}x" for phase in ("step", "rollout")),
        f"{ours['peak_gb'] / result['peak_gb']:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="../shared/data/gsm8k/train.jsonl", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=("generate", "static", "continuous", "vllm"),
        default=["generate"],
        help="how the peers sample",
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="the peers'; grpokit chooses its own"
    )
    parser.add_argument("--batch", type=int, choices=(1, 2, 4, 8, 16), default=8, help="per_device_train_batch_size")
    parser.add_argument("--checkpointing", action="store_true", help="gradient checkpointing, for every trainer")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    if not Path(options["data"]).is_file():
        parser.error(f"{options['data']} is missing: pass GSM8K's train.jsonl as --data")

    for workload in options["workloads"]:
        ours = run_worker("grpokit", options | {"workload": workload}) or sys.exit(1)
        print(
            f"\n{workload}, {options['model']}\n\n{HEADER}\n{'|---' * 10}|\n{table_row('grpokit', ours, ours)}",
            flush=True,
        )
        for peer in options["peers"]:
            for mode in options["modes"]:
                if result := run_worker(peer, options | {"workload": workload, "mode": mode}):
                    print(table_row(f"{peer}, {mode}", result, ours), flush=True)


if __name__ == "__main__":
    main()

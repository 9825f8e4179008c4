"""Time grpokit against its peers, one after another on an idle machine, and print a Markdown table.

The standard workload: GSM8K, the format instruction as system prompt, 2 prompts x 8 completions a step,
at most 200 new tokens, LoRA rank 16 and beta 0. The long-prompt one has 1,000-token prompts and 64 new tokens.
Then it times the start of a run, and the peer with the fastest step does each whole job of benchmarks/job.py.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.job import TARGETS, job_rows
from benchmarks.limits import limit_line
from benchmarks.speed_worker import GROUP, PROMPTS, WORKLOADS, fastest_dtype, peer_command
from benchmarks.start import start_lines
from grpokit.export.gguf_file import write_gguf

ROOT = Path(__file__).parents[1]
PEERS = ("trl-1.14.2", "trl-newest", "unsloth")
MODES = ("generate", "static", "continuous")
HEADER = (
    "| trainer | s a step (range) | rollout | reward | update | ms a token | peak GB "
    "| step ratio | rollout ratio | memory share |"
)


def run_worker(trainer: str, options: dict[str, Any], timeout: float | None = None) -> dict[str, Any] | None:
    python, env = peer_command(trainer)
    if not python.exists():
        print("unsloth is left out: `make bench` installs it.", file=sys.stderr)
        return None
    command = [str(python), "-m", "benchmarks.speed_worker", json.dumps(options | {"trainer": trainer})]
    try:
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        print(f"{trainer} with {options['mode']} took more than {timeout} s.", file=sys.stderr)
        return None
    if done.returncode:
        print(f"{trainer} failed with status {done.returncode}:\n{done.stderr[-1000:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def per_token(run: dict[str, Any], phase: str) -> float:
    return sum(run[phase]) / sum(run["tokens"])


def table_row(name: str, result: dict[str, Any], ours: dict[str, Any]) -> str:
    """Return a row that gives grpokit's speed and memory, for each completion token, as ratios to this peer's."""

    step, rollout, reward = (sum(result[phase]) / len(result["step"]) for phase in ("step", "rollout", "reward"))
    cells = [
        name,
        f"{step:.1f} ({min(result['step']):.1f} to {max(result['step']):.1f})",
        f"{rollout:.1f}",
        f"{reward:.2f}",
        f"{step - rollout - reward:.1f}",
        f"{1000 * per_token(result, 'step'):.1f}",
        f"{result['peak_gb']:.1f}",
        *(f"{per_token(result, phase) / per_token(ours, phase):.2f}x" for phase in ("step", "rollout")),
        f"{ours['peak_gb'] / result['peak_gb']:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def fastest_mode(peer: str, options: dict[str, Any]) -> str:
    """Try each way to sample on one rollout. Where there is vLLM, that is the one."""
    if torch.cuda.is_available() and find_spec("vllm"):
        return "vllm"
    trial = options | {"trial": True}  # at the full length, because a static cache is fast only while it is short
    trials = {mode: run_worker(peer, trial | {"mode": mode}, timeout=options["patience"]) for mode in MODES}
    seconds = {mode: result["seconds"] for mode, result in trials.items() if result}
    print(f"\nms a token in a trial of {peer}:", ", ".join(f"{mode} {1000 * s:.0f}" for mode, s in seconds.items()))
    return min(seconds, key=seconds.__getitem__, default=MODES[0])


def llama_cpp_line(options: dict[str, Any], ours: dict[str, Any]) -> str:
    """Time llama.cpp on as many tokens and rows. Each group shares its prompt, and nothing is sampled.

    In float32, because conda-forge's build is five times slower in float16.
    """
    if not (program := shutil.which("llama-batched-bench")):
        return "llama.cpp is left out: conda install -c conda-forge llama.cpp"
    rows = PROMPTS * GROUP
    length = round(fmean(ours["tokens"]) / rows)
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = (cls.from_pretrained(options["model"]) for cls in (AutoModelForCausalLM, AutoTokenizer))
        write_gguf(model, tokenizer, (tokenizer.eos_token_id,), file := Path(folder, "model.gguf"), torch.float32)
        sizes = f"-npp {ours['prompt_length']} -ntg {length} -npl {rows} -c {rows * (ours['prompt_length'] + length)}"
        flags = f"{sizes} -pps -kvu -t {torch.get_num_threads()} --output-format jsonl".split()
        output = subprocess.run([program, "-m", file, *flags], capture_output=True, text=True, check=True).stdout
    timing = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    theirs, own = (PROMPTS * timing["t_pp"] + timing["t_tg"]) / (rows * length), per_token(ours, "rollout")
    return f"Rollouts alone: llama.cpp in float32 {1000 * theirs:.1f} ms a token, grpokit {1000 * own:.1f}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="../shared/data/gsm8k/train.jsonl", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="*", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--mode", choices=(*MODES, "vllm"), help="how the peers sample (default: the fastest)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="the peers' (default: the fastest)")
    parser.add_argument("--checkpointing", action="store_true", help="gradient checkpointing, for every trainer")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=int, default=300, help="seconds for the trial of one mode")
    given: dict[str, Any] = vars(parser.parse_args()) | {"trial": False}
    if not Path(given["data"]).is_file():
        parser.error(f"{given['data']} is missing: pass GSM8K's train.jsonl as --data")
    given["dtype"] = given["dtype"] or fastest_dtype()

    rival = None  # the peer whose step was fastest in the first workload, with its options
    for workload in given["workloads"]:
        options: dict[str, Any] = given | {"workload": workload, **WORKLOADS[workload]}
        # All the peers sample through the same release of transformers, so one trial serves them all.
        options["mode"] = options["mode"] or fastest_mode(options["peers"][0], options)
        ours = run_worker("grpokit", options) or sys.exit(1)
        print(f"\n{workload}, {options['model']}; peers in {options['dtype']} with {options['mode']}\n")
        print(HEADER, "|---" * 10 + "|", table_row("grpokit", ours, ours), sep="\n", flush=True)
        results = {}
        for peer in options["peers"]:
            if result := run_worker(peer, options):
                results[peer] = per_token(result, "step") / per_token(ours, "step")
                print(table_row(peer, result, ours), flush=True)
        if fastest := min(results, key=results.__getitem__, default=None):
            rival = rival or (fastest, options)
            print(
                f"\nThe fastest peer is {fastest}, and grpokit is {results[fastest]:.1f} times as fast for each token."
            )
        if not torch.cuda.is_available():
            print(f"\n{limit_line(options['model'], fastest_dtype(), ours)}")
        print(f"\n{llama_cpp_line(options, ours)}", flush=True)
    if rival and given["jobs"]:
        print("", *start_lines(Path(given["data"])), sep="\n", flush=True)
        for task in given["jobs"]:
            print("\n" + tabulate(job_rows(task, *rival), "keys", "github", disable_numparse=True), flush=True)


if __name__ == "__main__":
    main()

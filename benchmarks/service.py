"""Time examples/grpo_loop.py on `grpokit serve`, and train_grpo.py on the same work. Then let the example learn."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from grpokit.storage.folder import RunFolder

CONFIG = ["--config", "configs/demo.yaml"]
SAME_WORK = [
    "--reward_funcs=benchmarks/speed_worker.py:spread",  # so that neither can skip a group
    "--learning_rate=1e-9",  # so that both sample from the same model throughout
    "--temperature=1",
    "--min_p=0",  # the SDK has none
    "--trl_options={shuffle_dataset: false}",
    "--eval_data_path=null",
]
Steps = list[tuple[float, float]]  # tokens and seconds


@contextmanager
def serving(folder: str) -> Iterator[dict[str, str]]:
    """Yield a client's environment."""
    env = os.environ | dict.fromkeys(("GRPOKIT_API_KEY", "TINKER_API_KEY"), f"tml-{os.urandom(16).hex()}")
    serve = [sys.executable, "-m", "grpokit", "serve", *CONFIG, "--port=0", f"--service_dir={folder}"]
    with subprocess.Popen(serve, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://[\d.:]+", line)))
            yield env | {"TINKER_BASE_URL": url}
        finally:
            server.terminate()


def run_example(folder: str, *flags: str) -> str:
    with serving(folder) as env:
        return subprocess.check_output([sys.executable, "examples/grpo_loop.py", *CONFIG, *flags], env=env, text=True)


def run_recipe(folder: str, *flags: str) -> Steps:
    subprocess.run([sys.executable, "train_grpo.py", *CONFIG, *flags, f"--output_dir={folder}"], check=True)
    metrics = RunFolder(folder).read_lines("metrics.jsonl")
    return [(8 * row["groups_sampled"] * row["completions/mean_length"], row["step_time"]) for row in metrics]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed", type=int, default=4, help="steps of each")
    parser.add_argument(
        "--learnt", type=int, default=12, help="steps of the example with the demo's rewards; 0 for none"
    )
    options = parser.parse_args()
    flags = [*SAME_WORK, f"--max_steps={options.timed}"]
    with tempfile.TemporaryDirectory() as folder:
        found = re.findall(r"(\d+) tokens, ([\d.]+) s", run_example(f"{folder}/service", *flags))
        example, recipe = [(float(a), float(b)) for a, b in found], run_recipe(f"{folder}/run", *flags)
        print("| | seconds a step (range) | ms a completion token |\n|---|---|---|")
        for name, steps in (("examples/grpo_loop.py", example), ("train_grpo.py", recipe)):
            tokens, seconds = zip(*steps, strict=True)
            spread = f"{sum(seconds) / len(steps):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
            print(f"| {name} | {spread} | {1000 * sum(seconds) / sum(tokens):.1f} |", flush=True)
        if options.learnt:
            print(f"\n{run_example(f'{folder}/service', f'--max_steps={options.learnt}')}")


if __name__ == "__main__":
    main()

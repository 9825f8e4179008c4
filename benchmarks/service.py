"""Run examples/grpo_loop.py against `grpokit serve`, and then train_grpo.py on the same problems, and compare steps."""

import argparse
import os
import re
import subprocess
import sys
import tempfile

from grpokit.runs.folder import RunFolder

CONFIG = ["--config", "configs/demo.yaml"]
# The SDK has no min_p, and the example takes the problems in the file's order.
SAME_WORK = ["--temperature=1", "--min_p=0", "--trl_options={shuffle_dataset: false}", "--eval_data_path=null"]


def run_example(folder: str, steps: int) -> list[tuple[float, float]]:
    """Each step's tokens and seconds."""
    env = os.environ | dict.fromkeys(("GRPOKIT_API_KEY", "TINKER_API_KEY"), f"tml-{os.urandom(16).hex()}")
    serve = [sys.executable, "-m", "grpokit", "serve", *CONFIG, "--port=0", f"--service_dir={folder}"]
    with subprocess.Popen(serve, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://[\d.:]+", line)))
            example = [sys.executable, "-m", "examples.grpo_loop", *CONFIG, f"--max_steps={steps}"]
            output = subprocess.check_output(example, env=env | {"TINKER_BASE_URL": url}, text=True)
        finally:
            server.terminate()
    print(output, flush=True)
    return [(float(tokens), float(seconds)) for tokens, seconds in re.findall(r"(\d+) tokens, ([\d.]+) s", output)]


def run_recipe(folder: str, steps: int) -> list[tuple[float, float]]:
    flags = [*CONFIG, *SAME_WORK, f"--max_steps={steps}", f"--output_dir={folder}"]
    subprocess.run([sys.executable, "train_grpo.py", *flags], check=True)
    return [
        (64 * row["completions/mean_length"], row["step_time"]) for row in RunFolder(folder).read_lines("metrics.jsonl")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16, help="of the example")
    parser.add_argument("--compared", type=int, default=5, help="the first steps, which train_grpo.py takes too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        example = run_example(f"{folder}/service", options.steps)[: options.compared]
        recipe = run_recipe(f"{folder}/run", options.compared)
    print("| | seconds a step | ms a completion token |\n|---|---|---|")
    for name, steps in (("examples/grpo_loop.py", example), ("train_grpo.py", recipe)):
        tokens, seconds = map(sum, zip(*steps, strict=True))
        print(f"| {name} | {seconds / len(steps):.1f} | {1000 * seconds / tokens:.1f} |")


if __name__ == "__main__":
    main()

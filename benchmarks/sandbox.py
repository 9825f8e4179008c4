"""Run MBPP's reference solutions through `code_tests_reward_func`, beside plain unsandboxed processes as the peer."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rewards import code_tests_reward_func


def unsandboxed(row: dict[str, Any]) -> int:
    program = "\n".join([row["code"], row["test_setup_code"], *row["test_list"]])
    return subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/mbpp/mbpp.jsonl"))
    rows = list(map(json.loads, parser.parse_args().data.read_text(encoding="utf-8").splitlines()))
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in ("test_list", "test_setup_code")}
    started = time.perf_counter()
    shares = code_tests_reward_func([row["code"] for row in rows], **columns)
    middle = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        plain_passes = list(pool.map(unsandboxed, rows)).count(0)
    ours, plain = len(rows) / (middle - started), len(rows) / (time.perf_counter() - middle)
    failed = [row["task_id"] for row, share in zip(rows, shares, strict=True) if share != 1]
    print(f"In the sandbox: {ours:.1f} a second, and {len(rows) - len(failed)} of {len(rows)} pass. Not: {failed}.")
    print(f"In one plain process each: {plain:.1f} a second, and {plain_passes} pass. The ratio is {ours / plain:.2f}.")


if __name__ == "__main__":
    main()

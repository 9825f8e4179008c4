"""Write the data of `make demo-tools`: word problems with large numbers, and conversations for a warm start.

The conversations have small numbers. A third of them use the calculator, and the rest answer at once. So they show
what a call looks like, and not when to make one.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from make_problems import make_problems  # type: ignore[import-not-found,unused-ignore]
from transformers.utils import get_json_schema

from tools.arithmetic import calculator


def conversation(problem: dict[str, Any], uses_tool: bool) -> dict[str, Any]:
    ((expression, result),) = re.findall(r"(\d+ . \d+) = (\d+)", problem["answer"])
    call = {"name": "calculator", "arguments": {"expression": expression}}
    detour = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    reply = {"role": "assistant", "content": f"<answer>{result}</answer>"}
    messages = [{"role": "user", "content": problem["question"]}, *(detour if uses_tool else []), reply]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/tools-data"))
    folder = parser.parse_args().out
    small = make_problems(144, difficulty=1, seed=0, test=False)
    files = {
        "warm_start": [conversation(problem, uses_tool=place % 3 == 0) for place, problem in enumerate(small)],
        "train": make_problems(400, difficulty=5, seed=0, test=False),
        "test": make_problems(100, difficulty=5, seed=0, test=True),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()

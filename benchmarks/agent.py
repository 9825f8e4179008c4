"""Time a step of 32 agents beside a step of the same episodes through `tools:`.

Each episode has three turns. An untrained model seldom calls a tool, so the first two are taken as calls in both.
"""

import argparse
import json
import tempfile
from statistics import median
from typing import Any
from unittest import mock

from transformers.utils import get_json_schema

from benchmarks.turns import MODEL, TOKENS
from conf_train import load_config
from grpokit.tokens.tool_call_parser import ToolCallParser
from tools.arithmetic import calculator
from train_grpo import ModelTrainer

TOOLS = [get_json_schema(calculator)]


def agent(row: dict[str, Any], client: Any, model: str) -> None:
    messages = row["prompt"]
    while calls := (
        reply := client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
    ).tool_calls:
        result = calculator(**json.loads(calls[0].function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": calls[0].id, "content": result}]


def two_calls(
    call_parser: ToolCallParser, context: list[int], token_ids: list[int], text: str
) -> tuple[dict[str, Any], bool]:
    if call_parser._spelt(context).count("</tool_response><|im_end|>") >= 2:
        return {"role": "assistant", "content": text}, False
    function = {"name": "calculator", "arguments": {"expression": f"{sum(token_ids) % 900 + 100} * 731"}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}, True


def varied(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 7 for ids in completion_ids]


def steps(count: int, **source: Any) -> list[dict[str, Any]]:
    """Return the metrics of each step but the first, which warms up."""
    keys: dict[str, Any] = {"model_name": MODEL, "train_data_path": "data/test.jsonl", "system_prompt": ""}
    keys |= {"max_completion_length": TOKENS, "gradient_accumulation_steps": 4, "learning_rate": 1e-6}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(ToolCallParser, "read", two_calls):
        config = load_config(**keys, **source, reward_funcs=[varied], max_steps=count + 1, output_dir=folder)
        recipe = ModelTrainer(config)
        trainer = recipe.make_trainer(*recipe.load_model(), recipe.load_data(config.train_data_path))
        trainer.train()
    rows = trainer.state.log_history[1 : count + 1]
    return [row | {"step": sum(row[f"time/{part}"] for part in ("rollout", "reward", "update"))} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1)
    count = parser.parse_args().steps
    found = {"tools": steps(count, tools="calculator"), "agent": steps(count, agent=agent)}
    for key in ("tokens/sampled", "episodes/turns", "time/rollout", "step"):
        by_tools, by_agent = (median(row[key] for row in rows) for rows in found.values())
        print(f"{key}: {by_tools:.2f} with tools, and {by_agent:.2f} with the agent: {by_agent / by_tools:.2f} times.")


if __name__ == "__main__":
    main()

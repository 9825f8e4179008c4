"""Time a rollout of three turns beside one turn with the same tokens, and beside stock TRL with `tools=`.

Each episode samples 3 x 32 tokens, and is answered twice by a tool. An untrained model seldom calls one, so every turn
is taken as a call, in both trainers. In the single turn, the inserted tokens are part of each prompt.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

from conf_train import load_config
from grpokit.data.dataset import load_dataset
from grpokit.models.backends import load_model
from grpokit.models.libraries import set_up
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import rollouts_of
from grpokit.rollout.sampler import make_sampler
from grpokit.tokens.tool_call_parser import ToolCallParser
from tools.arithmetic import calculator

MODEL, TOKENS, PROMPTS, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 2, 8


def a_call() -> dict[str, Any]:
    function = {"name": "calculator", "arguments": {"expression": f"{random.randrange(100, 999)} * 731"}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def stock_seconds(prompts: list[Any]) -> tuple[float, float]:
    """Return stock TRL's seconds and mean sampled tokens. It gets Qwen2.5's template, which knows tools."""
    import datasets
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=qwen2_5_chat_template, padding_side="left")
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"max_completion_length": 1024, "max_tool_calling_iterations": 2}
        options |= {"generation_kwargs": {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}}
        args = GRPOConfig(
            folder, use_cpu=True, bf16=False, num_generations=GROUP, model_init_kwargs={"dtype": "float32"}, **options
        )
        given = {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_dict({"prompt": prompts})}
        trainer = GRPOTrainer(MODEL, lambda completions, **_: [0] * len(completions), args, tools=[calculator], **given)
        rows = [{"prompt": prompt} for prompt in prompts for _ in range(GROUP)]
        seconds, generate = [], trainer._generate

        def timed(*arguments: Any) -> None:
            seconds.append(seconds_of(lambda: generate(*arguments)))
            raise StopIteration  # the rest is not the rollout

        with (
            mock.patch("trl.trainer.grpo_trainer.parse_response", side_effect=lambda *_, **__: a_call()),
            mock.patch.object(trainer, "_generate", timed),
            suppress(StopIteration),
        ):
            trainer.model.train()
            trainer._generate_and_score_completions(rows)
    return seconds[0], trainer._metrics["train"]["completions/mean_length"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    keys: dict[str, Any] = {"model_name": MODEL, "train_data_path": "data/test.jsonl", "dtype": "float32"}
    config = load_config(**keys, tools="calculator", max_turns=3, max_completion_length=TOKENS)
    plan = set_up(config)
    sampler = make_sampler(config, plan, *load_model(config, plan))
    problems, endless = (
        list(load_dataset(config.train_data_path, config))[:PROMPTS],
        replace(sampler.sampling, end_tokens=()),
    )

    with mock.patch.object(ToolCallParser, "read", side_effect=lambda *_: (a_call(), True)):
        rollouts = rollouts_of(collect(sampler, problems, GROUP, endless))  # which also warms up
        inserted = [[token for turn in each.turns[1::2] for token in turn.token_ids] for each in rollouts]
        prompts = [each.prompt_ids + more for each, more in zip(rollouts, inserted, strict=True)]
        pairs = [
            (
                seconds_of(lambda: collect(sampler, problems, GROUP, endless)),
                seconds_of(lambda: sampler.generate(prompts, replace(endless, max_tokens=3 * TOKENS))),
            )
            for _ in range(parser.parse_args().repeats)
        ]
    three, one = map(median, zip(*pairs, strict=True))
    first = rollouts[0]
    print(f"Each has {len(first.prompt_ids)} tokens of prompt, {first.length} sampled, {len(inserted[0])} inserted.")
    print(f"Three turns take {three:.2f} s, and one takes {one:.2f} s. The ratio is {three / one:.2f}.")
    stock, sampled = stock_seconds([problem["prompt"] for problem in problems])
    print(
        f"Stock TRL takes {stock:.2f} s for {sampled:.0f} sampled tokens each, which is {stock / three:.1f} times ours."
    )


if __name__ == "__main__":
    main()

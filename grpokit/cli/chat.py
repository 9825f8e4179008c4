"""Try a trained model. Each line is one question, asked as in training: after the run's system prompt and examples."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpokit.cli.project import add_run_argument
from grpokit.config.command_line import Parser, count
from grpokit.console import note, printable, warn
from grpokit.data.images import attach_images
from grpokit.data.records import Fields
from grpokit.data.turns import readable
from grpokit.errors import UserCodeError
from grpokit.runs.opening import open_run


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip().encode(errors="replace").decode()


def _stream(sampler: Any, prompt_ids: list[int], sampling: Any) -> None:
    shown = ""

    def show(token_ids: list[int]) -> None:
        nonlocal shown
        text = sampler.text(prompt_ids, token_ids).rstrip("\ufffd")  # a character may span several tokens
        print(printable(text[len(shown) :]), end="", flush=True)
        shown = max(shown, text, key=len)

    with suppress(KeyboardInterrupt):  # it ends this answer, and no more
        (completion,) = sampler.generate([prompt_ids], replace(sampling, watch=show))
        if sampler.is_cut_off(completion.token_ids):
            print(" [cut off]", end="")
    print("\n", flush=True)


def _play(sampler: Any, problem: Fields, sampling: Any) -> None:
    """Play a whole episode, and print it a turn at a time."""
    from grpokit.rollout.environment_worker import close_environments
    from grpokit.rollout.episodes import play

    shown = 0

    def show(rollout: Any) -> None:
        nonlocal shown
        print(printable(readable(rollout.messages[shown:])), flush=True)
        shown = len(rollout.messages)

    with suppress(KeyboardInterrupt):
        try:
            (rollout,) = play(sampler, [problem], sampling, show)
            if sampler.agent:  # its turns are known only at the end
                show(rollout)
            if rollout.fault:
                raise UserCodeError(f"The agent failed: {rollout.trace}")
            print("[cut off]\n" if rollout.cut_off else "", flush=True)
        except UserCodeError as error:
            warn(f"{error} A line may also be a whole row, as a JSON object with a question.")
    close_environments()


def _row(line: str) -> Fields:
    """Read a typed line as a row, because it may name an image, or what an environment needs."""
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("question"), str):
            return row
    return {"question": line}


def main(arguments: list[str]) -> None:
    parser = Parser("chat", __doc__)
    add_run_argument(parser)
    parser.add_argument("--sample", action="store_true", help="sample as training did, instead of greedily")
    parser.add_argument("--max_completion_length", metavar="N", type=count, help="default: the run's")
    options = parser.parse_args(arguments)
    run, config = open_run(options.run, options.trust_remote_code, runs_tools=True)
    config = config.with_keys(max_completion_length=options.max_completion_length or config.max_completion_length)

    from grpokit.models.source import prompt_limit  # these load torch
    from grpokit.runs.results import trained_preamble
    from grpokit.runs.trained_model import load_sampler, with_weights

    sampler = load_sampler(with_weights(config, str(options.run), "RUN"))
    limit = prompt_limit(config.model_copy(update={"max_prompt_length": 32_768}), sampler.model.config)
    turns = trained_preamble(run, config)
    note("Ask one question a line. Ctrl-D ends.")
    if sampler.codec.image_processor:
        note('To ask about an image, write {"question": "What is this?", "image": "photo.jpg"}.')
    sampling = sampler.sampling if options.sample else sampler.sampling.greedy()
    sampling = replace(sampling, holds_to_labels=True)
    for line in _questions():
        row: Fields = _row(line) if sampler.keys.has_episodes or sampler.codec.image_processor else {"question": line}
        asked = [{"role": "user", "content": row["question"]}]
        try:
            images = row.pop("images", None) or row.pop("image", None)
            if images:
                row["images"] = attach_images(asked, images, Path())
            prompt = row["question"] if turns is None else [*turns, *asked]
            (prompt_ids,) = sampler.codec.encode([prompt])
        except ValueError as error:
            warn(f"That line cannot be used: {str(error).rstrip('.')}.")
            continue
        if len(prompt_ids) > limit:
            warn(f"That prompt has {len(prompt_ids):,} tokens, and the limit is {limit:,}. Ask something shorter.")
        elif sampler.keys.has_episodes:
            _play(sampler, row | {"prompt": prompt}, sampling)
        else:
            image_batch = sampler.codec.image_batch(row.get("images", ()))
            _stream(sampler, prompt_ids, replace(sampling, image_batch=image_batch))

"""Endless problems from reasoning-gym: `gym:NAME`, or `gym:NAME?size=500&option=value`."""

import ast
import inspect
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import parse_qsl

import yaml

from grpokit.config.sources_and_rewards import GYM
from grpokit.console import warn
from grpokit.data.records import Record
from grpokit.errors import InputError, first_line, suggest

SIZE = 1000
MAX_SIZE = 1_000_000
HELD_OUT_EVERY = 5  # one question in so many, by its checksum, is never trained on
MAX_MISSES = 1000  # draws in a row with no new question
# The functions that run text as code. Those of SymPy call eval.
_RUNS_TEXT = {"eval", "exec", "parse_expr", "sympify", "lambdify", "simplify", "expand", "Poly"}


@cache
def _task(spec: str, seed: int = 0) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise InputError(f"{spec} needs reasoning-gym. Run pip install '.[gym]'.") from None
    name, _, query = spec.removeprefix(GYM).partition("?")
    if name not in DATASETS:
        raise InputError(f"{spec}: reasoning-gym has no task {name}.{suggest(name, DATASETS)} Name one of its own.")
    options = {key: yaml.safe_load(value) for key, value in parse_qsl(query, keep_blank_values=True)}
    known = DATASETS[name][1].__dataclass_fields__
    unknown = options.keys() - known
    if unknown:
        key = next(iter(unknown))
        raise InputError(f"{spec}: {name} has no option {key}.{suggest(key, known)} It has {', '.join(known)}.")
    try:
        return create_dataset(name, **{"seed": seed, "size": SIZE} | options)
    except Exception as error:  # it checks its options with assert, among other ways
        raise InputError(f"{spec}: {name} refuses its options ({first_line(error)}). Mend them.") from None


def gym_rows(spec: str, seed: int, held_out: bool) -> Iterator[Record]:
    """Generate a task's problems. Held-out ones do not depend on the run's seed, so that runs can be compared."""
    # reasoning-gym seeds item n with the task's seed + n, so the seeds of different runs lie far apart.
    task_seed = 0 if held_out else (seed + 1) * 10 * HELD_OUT_EVERY * MAX_SIZE
    task = _task(spec, task_seed)
    if not 0 < task.size <= MAX_SIZE:
        raise InputError(f"{spec}: size must be from 1 to {MAX_SIZE:,}. Mend it.")
    seen: set[str] = set()
    index = last_hit = 0
    while len(seen) < task.size and index - last_hit < MAX_MISSES:
        item = task[index]
        index += 1
        key = " ".join(item["question"].casefold().split())
        if key not in seen and (zlib.crc32(key.encode()) % HELD_OUT_EVERY == 0) == held_out:
            seen.add(key)
            last_hit = index
            fields = {"question": item["question"], "answer": item["answer"]}
            fields["gym"] = json.dumps({"spec": spec, "entry": item}, default=str)
            yield Record(f"{spec}, problem {len(seen)}", fields)
    if len(seen) < task.size:
        warn(f"{spec} gives only {len(seen):,} different {'held-out' if held_out else 'training'} problems.")


@cache
def _runs_text(scorer: object) -> bool:
    """Say whether a scorer, or any function of its file that the scorer names, evaluates text as code."""
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[scorer.__module__])))
    bodies = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    named = {"score_answer"}
    reached: set[str] = set()
    while named != reached:
        reached = set(named)
        inside = (node for body in bodies if body.name in reached for node in ast.walk(body))
        named |= {getattr(node, "id", None) or getattr(node, "attr", "") for node in inside}
    return bool(named & _RUNS_TEXT)


def safe_task(spec: str) -> Any:
    """Return a task, and refuse one whose scorer would run the model's text as code."""
    task = _task(spec)
    if _runs_text(task.score_answer):
        raise InputError(
            f"{spec}: its scorer would run the model's text as code, outside the sandbox. Choose another task, or "
            "name rewards of your own in reward_funcs and eval_metric."
        )
    return task


def gym_solved(answer: str, gym: str) -> bool:
    """Say whether the task's own scorer gives the answer a full score. `gym` is the row's column of that name."""
    stored = json.loads(gym)
    task = safe_task(stored["spec"])

    def is_full(text: str) -> bool:
        with suppress(Exception):  # some scorers raise on text that they cannot read
            return bool(task.score_answer(text, stored["entry"]) >= 1)
        return False

    # Some scorers give a full score to any text that holds the gold answer, and one to any text at all.
    gold = str(stored["entry"]["answer"] or "").strip()
    is_lax = is_full("no idea") or (gold in answer and is_full(f"{answer} or not"))
    return (bool(gold) and answer == gold) or (is_full(answer) and not (gold and is_lax))

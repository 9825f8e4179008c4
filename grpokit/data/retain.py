"""Read the ordinary prompts on which a model should keep its behaviour.

Some are trained on, and the others measure what the model has lost.
"""

import random
from pathlib import Path

from grpokit.config.shared_config import SharedConfig
from grpokit.config.value_types import DataKind
from grpokit.data.conversations import read_conversations
from grpokit.data.near_duplicates import bare
from grpokit.data.problems import Problem
from grpokit.data.records import MAX_FILE_BYTES
from grpokit.data.roles import ColumnSample
from grpokit.errors import InputError
from grpokit.text_files import open_text

MIN_OWN_PROMPTS = 8
MAX_TRAINED = 256
MAX_MEASURED = 64


def _row(question: str) -> Problem:
    return {"prompt": [{"role": "user", "content": question}], "question": question}


def _bundled(name: str) -> list[str]:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()


class _Prompts(SharedConfig):
    """A config that reads prompts as they are, with none of the task's columns or instructions."""

    @property
    def data_kind(self) -> DataKind:
        return "prompts"


def _own_rows(config: SharedConfig) -> list[Problem]:
    """Read `retain_data_path`: rows in any layout of prompts, or a text file with a prompt on each line."""
    source = config.retain_data_path
    if isinstance(source, str) and source.lower().endswith(".txt"):
        with open_text(Path(source), MAX_FILE_BYTES, config.encoding) as file:
            rows = [_row(line.strip()) for line in file if line.strip()]
    else:
        keys = {
            "model_name": "-",
            "train_data_path": source,
            "system_prompt": None,
            "ignore_fields": ["all"],
            "encoding": config.encoding,
            "skip_bad_rows": config.skip_bad_rows,
        }
        rows = read_conversations(source, _Prompts.model_validate(keys), True, ColumnSample())
    distinct = {bare(row["question"]): {key: row[key] for key in ("prompt", "question")} for row in rows}
    if len(distinct) < MIN_OWN_PROMPTS:
        raise InputError(f"retain_data_path has {len(distinct)} different prompts. Give it at least {MIN_OWN_PROMPTS}.")
    return list(distinct.values())


def retain_rows(config: SharedConfig) -> tuple[list[Problem], list[Problem]]:
    """Return the prompts to train on, and other prompts to measure on.

    Each bundled prompt to measure on lists the words of a right answer under `words`.
    """
    if config.retain_data_path:
        rows = _own_rows(config)
        random.Random(0).shuffle(rows)
        count = min(MAX_MEASURED, len(rows) // 2)
        return rows[count : count + MAX_TRAINED], rows[:count]
    questions = (line.split("\t") for line in _bundled("retain_questions.tsv"))
    measured = [_row(question) | {"words": words.split("|")} for question, words in questions]
    return list(map(_row, _bundled("retain_prompts.txt"))), measured

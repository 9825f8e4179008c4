"""Run the rewards on JSON Lines with `completion` and the columns that they need, and print
one JSON object a line, with each reward's value under its name.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpokit.answers.format import completion_text
from grpokit.answers.gold import gold_answer
from grpokit.cli.project import file_and_config
from grpokit.config.command_line import Parser
from grpokit.config.key_groups import ModelKeys
from grpokit.config.named_code import relies_on_gold
from grpokit.config.shared_config import SharedConfig
from grpokit.console import print_json
from grpokit.data.columns import Columns
from grpokit.data.derived import VERL_ANSWER, dotted_paths, with_derived
from grpokit.data.images import take_images
from grpokit.data.json_rows import read_json
from grpokit.data.kind_detection import with_kinds
from grpokit.data.problems import as_list_means
from grpokit.data.prompts import preamble
from grpokit.data.records import MAX_FILE_BYTES, Fields
from grpokit.data.turns import as_messages
from grpokit.errors import InputError
from grpokit.scoring.loading import load_rewards
from grpokit.scoring.rewards import IMAGE_ARGUMENTS, Reward, require_columns, score
from grpokit.text_files import open_text


def _read(path: Path, config: SharedConfig, needs_gold: bool) -> Iterator[tuple[Fields, str]]:
    """Yield each row of the file as the rewards would see it in training, with its completion's text."""
    before = preamble(config)
    paths = dotted_paths(config)
    lists = "set" if config.has_sets else config.answer_lists
    with open_text(path, MAX_FILE_BYTES, config.encoding) as file:
        for place, fields, fault in read_json(file, path):
            fields = with_derived(fields, paths, None, place)
            given = fields.get(config.answer_column or "answer", fields.get(VERL_ANSWER))
            is_object = needs_gold and given and isinstance(given, dict)
            completion = fields.pop("completion", None)
            gold = json.dumps(given) if is_object else gold_answer(given)
            try:
                if fault or not isinstance(completion, str | list):
                    raise ValueError(fault or "the row has no completion. Give it one")
                if needs_gold and not gold:
                    raise ValueError("the row needs a gold answer. Give it one, or use other reward_funcs")
                prompt = [*before, {"role": "user", "content": str(fields.get("question", ""))}]
                take_images(prompt[-1:], fields, Columns(("question",), None, "answer"), config, path.parent)
                text = completion_text(as_messages(completion) if isinstance(completion, list) else completion)
            except ValueError as error:
                raise InputError(f"{place}: {error}.") from None
            if config.vision is False:
                fields = {f"data_{name}" if name in IMAGE_ARGUMENTS else name: value for name, value in fields.items()}
            listed = as_list_means(given, lists, None) if isinstance(given, list) else gold
            read = {"answer": listed, "data_answer": given} if gold else {}
            yield {"prompt": prompt} | fields | read, text


def _token_ids(rewards: list[Reward], rows: list[Fields], texts: list[str], config: ModelKeys) -> list[Any]:
    """Tokenise only for a reward that names `completion_ids`, because the tokenizer takes seconds to load."""
    given = [row.get("completion_ids") for row in rows]
    needy = [reward.__name__ for reward in rewards if "completion_ids" in reward.parameters]
    if not needy or None not in given:
        return given
    if config.model_name == "-":
        raise InputError(
            f"{needy[0]} needs tokens. Pass --model_name for its tokenizer, or give each row completion_ids."
        )
    from grpokit.models.source import read_tokenizer

    loaded = read_tokenizer(config)
    tokenizer = getattr(loaded, "tokenizer", loaded)  # a processor holds its tokenizer
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def main(arguments: list[str]) -> None:
    file, config = file_and_config(Parser("score", __doc__), arguments)
    if not config.reward_funcs:
        raise InputError(f"This {config.recipe} config has no reward_funcs to run. Pass one that does.")
    rewards = load_rewards(config.reward_funcs, config.reward_options, config)
    needs_gold = relies_on_gold(config) and any("answer" in reward.required for reward in rewards)
    pairs = list(_read(Path(file), config, needs_gold))
    if not pairs:
        raise InputError(f"{file} holds no rows. Give one JSON object a line.")
    rows = with_kinds([row for row, _ in pairs], config, config.label_names)
    texts = [text for _, text in pairs]
    require_columns(rewards, rows, file)
    values = score(rewards, rows, texts, _token_ids(rewards, rows, texts, config))
    for row in zip(*values.values(), strict=True):
        print_json(dict(zip(values, row, strict=True)))

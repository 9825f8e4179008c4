"""Find the rows that are copies or near copies of each other, so that a split can keep them on one side."""

import hashlib
import inspect
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from grpokit.config.key_groups import PromptKeys
from grpokit.data.images import image_hashes, same_pictures
from grpokit.data.mixing import without_added
from grpokit.data.problems import Problem
from grpokit.data.prompts import preamble
from grpokit.data.toolbox import load_toolbox
from grpokit.data.turns import IMAGE, images_of

PARAGRAPH_CHARS = 150  # a line of this length that several questions share is their passage
MAX_SHARE = 0.2  # a line or a picture that more of the rows have is an instruction or a logo
_PUNCTUATION = re.compile(r"(?<!\d)[.,:;!](?!\d)|[.,:;](?= |$)|[?¿¡\"'“”‘’«»…。、，！？]")


def folded(text: str) -> str:
    """Return the text without the differences of case and spacing that copies of a question may have."""
    return " ".join(text.casefold().split())


def bare(text: str) -> str:
    """Return the text without case, spacing and the punctuation that changes no meaning."""
    return folded(_PUNCTUATION.sub(" ", folded(unicodedata.normalize("NFKC", text))))


def context_finder(config: PromptKeys) -> Callable[[Problem], list[str]]:
    """Return a function that lists what makes a problem besides its question.

    That is its own earlier turns, its images, and the columns that an environment's `reset` names. If `reset` names
    none, all columns count. The config's system prompt and examples are no part of a problem.
    """
    preamble_texts = {turn["content"] for turn in preamble(config)}
    toolbox = load_toolbox(config)
    named = inspect.signature(toolbox.environment.reset).parameters.keys() if toolbox and toolbox.environment else None
    system_text = config.system_text

    def context(problem: Problem) -> list[str]:
        turns = [] if isinstance(problem["prompt"], str) else problem["prompt"]
        texts = (
            str(turn["content"]).replace(IMAGE, "").strip() if turn.get("images") else str(turn["content"])
            for turn in turns
        )
        own = (text for text in texts if text not in {*preamble_texts, problem["question"]})
        found = [*(folded(text.removesuffix(system_text)) for text in own), *image_hashes(turns)]
        if named is None:
            return found
        given = {name: value for name, value in without_added(problem).items() if value is not None}
        names = (given.keys() & named or given.keys()) - {"prompt", "question", "images"}
        return found + [json.dumps(given[name], default=str, sort_keys=True) for name in sorted(names)]

    return context


def problem_keys(rows: Sequence[Problem], config: PromptKeys) -> list[str]:
    """Return a text for each row, which is equal for two rows that ask the model the same."""
    context = context_finder(config)
    return ["\0".join([folded(row["question"]), *context(row)]) for row in rows]


def near_keys(rows: Sequence[Problem], config: PromptKeys) -> list[str]:
    """Return a text for each row, which is equal where only punctuation differs, or how a picture was saved."""
    context = context_finder(config)
    alike = same_pictures([image for row in rows for image in images_of(row["prompt"])])
    return ["\0".join([bare(row["question"]), *(alike.get(part, part) for part in context(row))]) for row in rows]


def problem_hash(row: Problem) -> str:
    """Return a short hash of a problem, which is the same under any recipe and any prompt."""
    parts = [bare(row["question"].replace(IMAGE, "")), *image_hashes(row["prompt"])]
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:12]


def clusters(rows: Sequence[Problem], config: PromptKeys) -> list[int]:
    """Return a number for each row, which is equal for near copies, and for questions on one passage or picture."""
    alike = same_pictures([image for row in rows for image in images_of(row["prompt"])])

    def shared_parts(row: Problem) -> set[str]:
        lines = (line for line in row["question"].splitlines() if len(line) >= PARAGRAPH_CHARS)
        return {*map(bare, lines), *(alike[image_hash] for image_hash in image_hashes(row["prompt"]))}

    parts = list(map(shared_parts, rows))
    counts = Counter(part for own in parts for part in own)
    # A union-find joins each row to the first row that has the same key, passage or picture.
    parents = list(range(len(rows)))
    first_row: dict[str, int] = {}

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, (key, own) in enumerate(zip(near_keys(rows, config), parts, strict=True)):
        for link in (key, *(f"\0{part}" for part in own if counts[part] <= MAX_SHARE * len(rows))):
            one, other = sorted((root(index), root(first_row.setdefault(link, index))))
            parents[other] = one
    return list(map(root, range(len(rows))))

"""Find out whether the gold answers of a column are a closed set of labels, and which labels those are."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median

from grpokit.answers.gold import gold_answer, gold_answers
from grpokit.answers.kinds import kind_of
from grpokit.answers.kinds.label import named_in, spelling
from grpokit.answers.kinds.sets import members
from grpokit.answers.options import options_of
from grpokit.data.mixing import ADDED, without_added
from grpokit.data.records import Fields

MAX_LABEL_LENGTH = 80
MAX_LISTED_LABELS = 30  # in the system prompt
MAX_CLASS_NUMBERS = 1000
USUAL = 0.9  # the share of the rows that a rule about a column must hold for
ROWS_READ = 200  # rows that are sampled to see whether the prompts name the labels
_CLASS_COLUMN = re.compile(r"(?i)label|class|categor|rating|stars|sentiment|intent|topic")


def _spread(rows: Sequence[Fields]) -> Sequence[Fields]:
    """Return at most `ROWS_READ` rows, evenly spaced."""
    return rows[:: len(rows) // ROWS_READ + 1]


def holds_class_numbers(rows: Sequence[Fields]) -> bool:
    """Say whether the gold answers are whole numbers from a column with a name such as label or class."""
    is_named = any(_CLASS_COLUMN.search(name) for name in rows[0].get(ADDED, ()))
    answers = {str(row.get("answer")) for row in rows} if is_named else set()
    return 0 < len(answers) <= MAX_CLASS_NUMBERS and all(re.fullmatch(r"-?\d{1,3}", answer) for answer in answers)


def class_names(rows: Sequence[Fields]) -> dict[str, str]:
    """Return the name of each class number, where a column beside the numbers always gives it."""
    if not holds_class_numbers(rows):
        return {}
    for column, value in without_added(rows[0]).items():
        if isinstance(value, str) and column not in ("question", "answer") and kind_of(value) == "text":
            pairs = {(row["answer"], str(row.get(column))) for row in rows}
            is_one_to_one = len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
            if is_one_to_one and (_CLASS_COLUMN.search(column) or 1 < len(pairs) <= len(rows) / 3):
                return dict(pairs)
    return {}


def _are_spans(rows: Sequence[Fields], labels: list[str]) -> bool:
    """Say whether each answer is copied from its question, which names few of the others."""
    candidates = labels[:ROWS_READ]
    named = ((row, named_in(row["question"], candidates)) for row in _spread(rows) if row["answer"] in candidates)
    shares = [row["answer"] in found and 2 * len(found) <= len(labels) for row, found in named]
    return fmean(shares or [0]) >= USUAL


def labels_of(rows: Sequence[Fields], kind: str = "auto") -> list[str]:
    """Return the labels, where nearly all gold answers are short texts that recur. A stray value is not a label.

    If `kind` is "label" or "set", every answer counts as one of that kind.
    """
    asked = {(row["question"], str(row.get("images")), gold_answer(row.get("answer"))) for row in rows}
    golds = [gold for *_, gold in asked if gold]
    if kind == "set":
        golds = [member for gold in golds for member in members(gold)]
    elif kind != "label":
        if not golds or any(isinstance(row.get("answer"), list) or options_of(row) for row in _spread(rows)):
            return []
        if not holds_class_numbers(rows):
            is_text = {gold: kind_of(gold) in ("text", "choice") or "-" in gold[1:] for gold in set(golds)}
            golds = [gold for gold in golds if is_text[gold] and len(gold) <= MAX_LABEL_LENGTH and "\n" not in gold]
    # Among the spellings of one label, the commonest comes last and so is kept.
    rarest_first = reversed(Counter(sorted(golds)).most_common())
    spellings = {spelling(gold): gold for gold, _ in rarest_first}
    counts = Counter(map(spelling, golds))
    # Where the usual label has ten rows or more, a label with one row is taken for a stray value.
    usual_counts = (count for count in counts.values() if count > 1 or max(counts.values()) == 1)
    least = 2 if counts and median(usual_counts) >= 10 else 1
    labels = sorted(spellings[label] for label, count in counts.items() if count >= least)
    if kind == "label":
        return labels
    recurring = sum(count for count in counts.values() if count > 1)
    is_closed = len(labels) > 1 and recurring >= USUAL * max(len(asked), len(golds)) and len(golds) >= 3 * len(labels)
    return labels if is_closed and (kind == "set" or not _are_spans(rows, labels)) else []


def should_list(rows: Sequence[Fields], labels: list[str]) -> bool:
    """Say whether the system prompt should list the labels: they are few, and the prompts do not name them."""
    if len(labels) > MAX_LISTED_LABELS:
        return False
    prompts = (" ".join(str(turn["content"]) for turn in row["prompt"]) for row in _spread(rows))
    return fmean(len(named_in(prompt, labels)) == len(labels) for prompt in prompts) < USUAL


def is_mostly_text(golds: Sequence[object]) -> bool:
    """Say whether a column holds spans or names, among which a number is a text like any other."""
    stride = len(golds) // (5 * ROWS_READ) + 1
    distinct = {gold for answer in golds[::stride] for gold in gold_answers(answer) if gold}
    return len(distinct) >= 20 and fmean(kind_of(gold) in ("text", "date") for gold in distinct) >= 2 / 3

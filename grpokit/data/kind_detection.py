"""Give each row the kind of its gold answer, which is found from the value and from the rest of its column."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations

from grpokit.answers.gold import gold_answer
from grpokit.answers.grader import KIND, same_value
from grpokit.answers.kinds import kind_of
from grpokit.answers.kinds.label import spelling
from grpokit.answers.options import options_of
from grpokit.config.key_groups import DataKeys
from grpokit.data.label_detection import is_mostly_text
from grpokit.data.mixing import SOURCE, with_added
from grpokit.data.records import Fields
from grpokit.errors import InputError


def _kind(row: Fields, gold: str, config: DataKeys, has_labels: bool, is_text: bool) -> str:
    is_whole_list = isinstance(row["answer"], list) and isinstance(row["answer"][0], list)
    if config.answer_kind != "auto":
        return config.answer_kind
    if config.answer_lists == "set" and is_whole_list:
        return "set"
    if has_labels:
        return "label"
    if ("\nB. " in str(row.get("question")) or "choices" in row or "options" in row) and options_of(row):
        return "choice"
    return "text" if is_text and kind_of(gold) in ("number", "math") else kind_of(gold)


def with_kinds(rows: Sequence[Fields], config: DataKeys, labels: Collection[str] = ()) -> list[Fields]:
    """Add the column `answer_kind` to the rows that have a gold answer. Each source's answers are judged apart."""
    by_source: dict[str, list[object]] = {}
    for row in rows:
        by_source.setdefault(str(row.get(SOURCE)), []).append(row.get("answer"))
    is_text = {source: is_mostly_text(golds) for source, golds in by_source.items()}

    def with_kind(row: Fields) -> Fields:
        gold = gold_answer(row.get("answer"))
        if not gold:
            return row
        kind = _kind(row, gold, config, bool(labels), is_text[str(row.get(SOURCE))])
        return with_added(row, {KIND: kind})

    return list(map(with_kind, rows))


def describe_kinds(rows: Sequence[Fields]) -> str:
    counts = Counter(row[KIND] for row in rows if KIND in row).most_common()
    if not counts:
        return ""
    return "Kinds of answer: " + ", ".join(f"{kind} ({count:,})" for kind, count in counts) + "."


def _are_variants(texts: Sequence[str]) -> bool:
    """Say whether some of the texts look like ways to write one answer: they share a word, or a value."""
    pairs = combinations(texts[:10], 2)
    return any(
        set(one.casefold().split()) & set(other.casefold().split()) or same_value(one, other) for one, other in pairs
    )


def refuse_doubtful_lists(rows: Sequence[Fields], name: str) -> None:
    """Refuse a column whose lists of texts could be sets of labels, as well as answers that are each right."""
    answers = (row["answer"] if isinstance(row.get("answer"), list) else [row.get("answer", 0)] for row in rows)
    lists = {
        frozenset(map(spelling, answer))
        for answer in answers
        if answer and all(isinstance(item, str) for item in answer)
    }
    several = sorted(sorted(texts) for texts in lists if len(texts) > 1)[:1000]
    uses = Counter(text for texts in lists for text in texts)
    recurring = [texts for texts in several if all(uses[text] > 1 for text in texts)]
    unrelated = [texts for texts in several if not _are_variants(texts)]
    if 2 * len(recurring) > len(several) or (len(unrelated) > 2 and 2 * len(unrelated) > len(several)):
        raise InputError(
            f"{name}: a gold answer such as {(recurring or unrelated)[0]!s:.80} could be a set, all of which must be "
            "given, or several answers that are each right. Set answer_lists to set or any, or to whole where the "
            "order counts."
        )

"""Read rows that need no answer, one at a time, and ask each as a run asked its training rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from grpokit.answers.grader import KIND
from grpokit.config.named_code import is_needed
from grpokit.config.shared_config import SharedConfig
from grpokit.data.choices import UNLETTERED
from grpokit.data.columns import Columns, plain_name, recognise
from grpokit.data.derived import dotted_paths, with_derived
from grpokit.data.layouts import flattened, our_fields
from grpokit.data.problems import Problem, PromptRules, make_problem
from grpokit.data.prompts import Messages, prompt_builders, with_preamble
from grpokit.data.records import Fields
from grpokit.data.sources import Table, read_tables
from grpokit.errors import InputError, MissingColumnError

ROWS_READ = 200  # to see how options were shown


class NewRow(NamedTuple):
    place: str
    fields: Fields  # as the file holds them
    problem: Problem | None
    fault: str | None = None  # why there is no problem, and the fix


def how_read(rows: list[Problem], config: SharedConfig) -> dict[str, Any]:
    """Return what a run records of its training rows, because new rows with no answers cannot show it."""
    kinds = Counter(row[KIND] for row in rows if row.get(KIND))
    unlettered = [f"\n- {row.get('answer')}" in row["question"] for row in rows[:ROWS_READ]]
    return {
        "layouts": config.layouts,
        "answer_kind": next((kind for kind, _ in kinds.most_common()), None),
        "has_unlettered_options": 2 * sum(unlettered) > len(unlettered),
    }


class NewRows:
    """The rows of a source. Each pass over them reads the source again, so they take no memory."""

    def __init__(self, source: str, config: SharedConfig, reading: dict[str, Any], preamble: Messages) -> None:
        """`reading` is what `how_read` gave for the run, or empty. `preamble` is the turns before each question."""
        self._source, self._config = source, config.model_copy(update={"answer_column": None})
        layouts = (
            Columns(tuple(each["question"]), each["messages"], each["answer"], tuple(each["named"]))
            for each in reading.get("layouts", ())
        )
        self._layouts = sorted(layouts, key=lambda columns: -len(columns.question))
        self._kind = "label" if config.label_names and not config.has_sets else reading.get("answer_kind") or "text"
        self._meaning = UNLETTERED if reading.get("has_unlettered_options") else config.choice_answer
        is_problems = config.data_kind == "problems"
        plain, ready = prompt_builders(config) if is_problems else (partial(with_preamble, preamble), list)
        self._asking = PromptRules(plain, ready, shows_call=is_needed(config, "sandbox"), wants_gold=False)

    def _columns(self, fields: Fields, place: str) -> Columns:
        """Return the columns that the run read, or else those that the names show, if they make a whole question."""
        names = {plain_name(name): name for name in fields}

        def own(name: str | None) -> str | None:
            return name and names.get(plain_name(name))

        for each in self._layouts:
            if all(map(own, each.question or [each.messages])):
                question, named = (tuple(map(str, map(own, part))) for part in (each.question, each.named))
                return Columns(question, own(each.messages), own(each.answer), named)
        found = recognise(fields, self._config, place, answer="")
        if self._layouts and not found.messages and len(found.question) < len(wanted := self._layouts[-1].question):
            raise MissingColumnError(
                f"{place}: the run's questions were made of {', '.join(wanted)}, and the columns are: "
                f"{', '.join(fields)}. Add what is missing, or set question_column."
            )
        return found

    def _problem(self, fields: Fields, place: str, table: Table) -> Problem:
        config = self._config
        fields = with_derived(our_fields(fields), dotted_paths(config), config.question_template, place)
        columns = self._columns(fields, place)
        if not config.has_episodes:  # an environment or an agent may need the answer to set its task up
            columns = replace(columns, answer=None)
        return make_problem(fields, columns, self._asking, config, table, False, self._meaning) | {KIND: self._kind}

    def entries(self) -> Iterator[tuple[Table, str, Fields, str | None]]:
        """Yield each row's table, place and cells, and the cause if it cannot be read."""
        known = [*(self._config.question_column or ()), *(name for each in self._layouts for name in each.question)]
        for table in read_tables([self._source], self._config.model_copy(update={"question_column": known}), True):
            for entry in table.rows:
                yield from ((table, *each) for each in flattened(entry))

    def __iter__(self) -> Iterator[NewRow]:
        for table, place, fields, fault in self.entries():
            try:
                if fault:
                    raise ValueError(fault)
                yield NewRow(place, fields, self._problem(fields, place, table))
            except ValueError as error:
                if isinstance(error, InputError) and not isinstance(error, MissingColumnError):
                    raise
                yield NewRow(place, fields, None, str(error) if isinstance(error, InputError) else f"{place}: {error}.")

"""Read rows that need no answer, one at a time, and build each prompt as a run built those of its training rows."""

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

ROWS_READ = 200  # training rows that are read to see how options were shown


class NewRow(NamedTuple):
    """A row to predict on, with the problem that was made of it, or the reason why none could be."""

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
    """The rows of a source to predict on. Each iteration reads the source again, so they take no memory."""

    def __init__(self, source: str, config: SharedConfig, reading: dict[str, Any], preamble: Messages) -> None:
        """`reading` is what `how_read` gave for the run, or empty. `preamble` is the turns before each question."""
        self._source = source
        self._config = config.model_copy(update={"answer_column": None})
        layouts = (
            Columns(tuple(layout["question"]), layout["messages"], layout["answer"], tuple(layout["named"]))
            for layout in reading.get("layouts", ())
        )
        self._layouts = sorted(layouts, key=lambda columns: -len(columns.question))
        has_one_label = config.label_names and not config.has_sets
        self._kind = "label" if has_one_label else (reading.get("answer_kind") or "text")
        self._meaning = UNLETTERED if reading.get("has_unlettered_options") else config.choice_answer
        is_problems = config.data_kind == "problems"
        plain, ready = prompt_builders(config) if is_problems else (partial(with_preamble, preamble), list)
        self._rules = PromptRules(plain, ready, shows_call=is_needed(config, "sandbox"), wants_gold=False)

    def _columns(self, fields: Fields, place: str) -> Columns:
        """Return the columns that the run read, or else those that the names show, if they make a whole question."""
        names = {plain_name(name): name for name in fields}

        def in_row(name: str | None) -> str | None:
            """Return a column's name as this row spells it, or None if the row lacks it."""
            return name and names.get(plain_name(name))

        for layout in self._layouts:
            if all(map(in_row, layout.question or [layout.messages])):
                question = tuple(map(str, map(in_row, layout.question)))
                named = tuple(map(str, map(in_row, layout.named)))
                return Columns(question, in_row(layout.messages), in_row(layout.answer), named)
        found = recognise(fields, self._config, place, answer="")
        wanted = self._layouts[-1].question if self._layouts else ()
        if not found.messages and len(found.question) < len(wanted):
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
        problem = make_problem(fields, columns, self._rules, config, table, False, self._meaning)
        return problem | {KIND: self._kind}

    def entries(self) -> Iterator[tuple[Table, str, Fields, str | None]]:
        """Yield each row's table, location and fields, and the cause if it cannot be read."""
        known = list(self._config.question_column or ())
        known += [name for layout in self._layouts for name in layout.question]
        config = self._config.model_copy(update={"question_column": known})
        for table in read_tables([self._source], config, True):
            for record in table.rows:
                for place, fields, fault in flattened(record):
                    yield table, place, fields, fault

    def __iter__(self) -> Iterator[NewRow]:
        for table, place, fields, fault in self.entries():
            try:
                if fault:
                    raise ValueError(fault)
                yield NewRow(place, fields, self._problem(fields, place, table))
            except ValueError as error:
                if isinstance(error, InputError) and not isinstance(error, MissingColumnError):
                    raise
                message = str(error) if isinstance(error, InputError) else f"{place}: {error}."
                yield NewRow(place, fields, None, message)

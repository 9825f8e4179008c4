"""Derive more fields from a row's own: values inside nested objects, and the question of `question_template`."""

import json
import re

from grpokit.config.key_groups import DataKeys
from grpokit.config.named_code import wants_gold
from grpokit.data.records import Fields
from grpokit.errors import MissingColumnError, suggest

TEMPLATED = "question_template"  # the field that holds the filled-in template
VERL_ANSWER = "reward_model.ground_truth"
SQUAD_ANSWER = "answers.text"
_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
_ABSENT = object()


def template_fields(config: DataKeys) -> list[str]:
    return list(filter(None, _FIELD.findall(config.question_template or "")))


def _at(fields: Fields, path: str) -> object:
    """Return the value at a dotted path, such as answers.text.0, or `_ABSENT` if there is none."""
    if path in fields:
        return fields[path]
    value: object = fields
    for step in path.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _filled(template: str, fields: Fields, place: str) -> str:
    """Fill in a template. str.format would take LaTeX's {} and {2} for fields."""

    def text_of(field: re.Match[str]) -> str:
        if not field[1]:  # a doubled brace stands for a single one
            return field[0][0]
        value = _at(fields, field[1])
        if value is _ABSENT or value is None:
            raise MissingColumnError(
                f"{place}: question_template names {field[1]}, which is not there.{suggest(field[1], fields)} "
                f"The columns are: {', '.join(fields)}. For plain braces, write {{{field[0]}}}."
            )
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)

    return _FIELD.sub(text_of, template)


def dotted_paths(config: DataKeys) -> list[str]:
    """Return the column names with a dot that may be read, each of which can be a path into a nested object."""
    named = [*(config.question_column or ()), config.answer_column or VERL_ANSWER, *(config.eval_columns or ())]
    if wants_gold(config):
        named.append(SQUAD_ANSWER)
    return [path for path in [*named, *config.text_column] if "." in path]


def with_derived(fields: Fields, paths: list[str], template: str | None, place: str) -> Fields:
    found = {path: value for path in paths if (value := _at(fields, path)) is not _ABSENT}
    return fields | found | ({TEMPLATED: _filled(template, fields, place)} if template else {})

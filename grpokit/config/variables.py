"""Read the values that a config writes as ${VARIABLE}, and put them back as they were written when it is stored."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from grpokit.config.shared_config import SharedConfig
from grpokit.config.sources_and_rewards import holds_rows
from grpokit.errors import InputError
from grpokit.secrets import REFERENCE, Place, is_secret, map_texts, redacted, remember

_PROSE = ("system_prompt", "question_template", "examples")  # there, only a whole value is a variable


def expanded(values: dict[str, object], sources: dict[str, str]) -> tuple[dict[str, object], dict[Place, str]]:
    """Return the values with each variable read, and what was written in each place that held one."""
    written: dict[Place, str] = {}

    def expand(place: Place, text: str) -> Any:
        key = str(place[0])
        is_whole = REFERENCE.fullmatch(text)
        if not is_whole and (key in _PROSE or not REFERENCE.search(text)):
            return text

        def read(reference: re.Match[str]) -> str:
            name = reference[1] or reference[2]
            if name not in os.environ:
                raise InputError(f"{sources.get(key, 'config')}: {key} needs the environment variable {name}. Set it.")
            return os.environ[name]

        value = REFERENCE.sub(read, text)
        written[place] = text
        if isinstance(values[key], dict):  # an option has no type that could read it, and may be a secret
            if not is_secret(str(place[-1]), value):
                with suppress(ValueError):
                    parsed = json.loads(value)
                    if isinstance(parsed, int | float):
                        return parsed
            for reference in REFERENCE.finditer(text):
                remember(read(reference))
        return value

    rows = {key: value for key, value in values.items() if key.endswith("_data_path") and holds_rows(value)}
    others = {key: value for key, value in values.items() if key not in rows}
    return map_texts(others, expand) | rows, written


def stored_keys(config: SharedConfig) -> dict[str, Any]:
    """Return every key as config.yaml holds it: resolved, but with variables as they were written and no secret."""
    keys: dict[str, object] = config.model_dump(mode="json") | {"overwrite": False, "accept_changed_rewards": False}
    if keys["save_path"] == str(config.default_save_path):  # unset, so that it follows a new output_dir
        keys["save_path"] = None
    for (*path, last), text in config.written_variables.items():
        with suppress(LookupError):  # an option of TRL's may have become a key
            holder: Any = keys
            for step in path:
                holder = holder[step]
            if isinstance(last, int) or last in holder:
                holder[last] = text
    return redacted(keys)


def resolved_variables(config: SharedConfig) -> dict[str, object]:
    """Return the value of each plain key that was written as a variable. Options and addresses may be secret."""
    keys = config.model_dump(mode="json")
    written = {str(place[0]) for place in config.written_variables}
    return {
        key: value
        for key, value in redacted(keys).items()
        if key in written and not isinstance(value, dict) and not key.endswith("_url")
        if key in SharedConfig.model_fields or not isinstance(value, str)
    }

"""Keep secrets out of run folders. A config names one as ${VARIABLE}, and is stored as it was written."""

import os
import re
from collections.abc import Callable
from typing import Any

Place = tuple[str | int, ...]  # the keys and indices that lead to a value in a config

REFERENCE = re.compile(r"^\$\{([A-Za-z_]\w*)\}$|\$\{([A-Z_][A-Z0-9_]+)\}")
HIDDEN = "[secret]"
_SURE_NAME = re.compile(
    r"(?i)(^|[_-])((api|access|private)[_-]?key|(hub|hf|api|access|auth|bearer)[_-]?token|secret([_-]?key)?"
    r"|pass(word|wd|phrase)|authorization|cookie)$"
)
_LIKELY_NAME = re.compile(r"(?i)(^|[_-])(key|token|auth|credentials?)$")  # sort_key and stop_token are no secrets
_LOOKS_RANDOM = re.compile(r"[\w+/=.-]{20,}|(?=.*\d)[\w+/=.-]{8,}")
_KEY = r"\b(?:sk-|hf_|gh[pos]_|tml-|xox[bp]-|AKIA|AIza)[\w-]{12,}|(?<=Bearer )[\w.+/=-]{8,}"
_SHAPES = re.compile(
    rf"{_KEY}|(?<=://)[^\s/@]+(?=@)|(?i:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[\w.%+/-]{{8,}}"
)
# These are narrower, because a tool's result may be code or prose that the task needs.
_CREDENTIALS = re.compile(rf"{_KEY}|(?<=://)[^\s/@:]*:[^\s/@]+(?=@)")
_known: set[str] = set()  # the secrets of the configs that this process has read


def map_texts(value: object, change: Callable[[Place, str], object], place: Place = ()) -> Any:
    """Return a copy of nested lists and dicts, in which `change` has replaced each text."""
    if isinstance(value, dict):
        return {key: map_texts(item, change, (*place, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change, (*place, index)) for index, item in enumerate(value)]
    return change(place, value) if isinstance(value, str) else value


def is_secret(name: str, text: str) -> bool:
    """Say whether an option or an environment variable with this name and value holds a secret."""
    if not text:
        return False
    if _SURE_NAME.search(name):
        return True
    return bool(_LIKELY_NAME.search(name) and _LOOKS_RANDOM.fullmatch(text))


def remember(secret: str) -> None:
    """Have `without_known` hide this text from now on."""
    _known.add(secret)


def _name_at(place: Place) -> str:
    return next(step for step in reversed(place) if isinstance(step, str))


def redacted(keys: dict[str, object]) -> dict[str, Any]:
    """Replace each secret that was typed into an option or an address by a variable with the option's name."""

    def redact(place: Place, text: str) -> str:
        key = str(place[0])
        is_option = isinstance(keys[key], dict) or key.endswith("_url")
        is_typed = not REFERENCE.search(text)
        if is_typed and (is_secret(_name_at(place), text) or (is_option and _SHAPES.search(text))):
            remember(text)
            return "${" + re.sub(r"\W", "_", _name_at(place)).upper() + "}"
        return text

    return map_texts(keys, redact)


def without_variable_names(keys: dict[str, object]) -> dict[str, object]:
    """Return keys that are equal for two configs which differ only in where they get their secrets."""
    return map_texts(redacted(keys), lambda _, text: REFERENCE.sub(HIDDEN, text))


def without_known(text: str) -> str:
    """Hide the secrets of the config and of the environment in a text. A plain word is left, as it may be chance."""
    secrets = _known | {value for name, value in os.environ.items() if is_secret(name, value)}
    distinctive = [secret for secret in secrets if len(secret) >= 8 and not secret.isalpha()]
    for secret in sorted(distinctive, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def scrubbed(message: str) -> str:
    """Hide the known secrets in an error's message, and whatever has the shape of a key."""
    return _SHAPES.sub(HIDDEN, without_known(message))


def without_credentials(text: str) -> str:
    """Hide the known secrets in what a tool or an environment says, any API key, and the password in an address."""

    def hide(match: re.Match[str]) -> str:
        return HIDDEN if re.search(r"[\d:]", match[0]) else match[0]

    return _CREDENTIALS.sub(hide, without_known(text))

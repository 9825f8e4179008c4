"""What a check found."""

from typing import NamedTuple

from grpokit.config.value_types import CheckName


class Finding(NamedTuple):
    name: CheckName
    message: str  # the cause and the cure
    is_error: bool = False  # only where it is certain to spoil the run, because training refuses it
    is_waived: bool = False

    @property
    def level(self) -> str:
        return "error" if self.is_error else "warning"

    def __str__(self) -> str:
        return f"{self.message} [{self.name}{', waived' if self.is_waived else ''}]"


def waive(findings: list[Finding], names: list[str]) -> list[Finding]:
    """Turn the errors that `ignore_checks` names into warnings."""
    return [
        each._replace(is_error=False, is_waived=True) if each.is_error and {each.name, "all"} & set(names) else each
        for each in findings
    ]

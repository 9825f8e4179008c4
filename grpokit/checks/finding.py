"""The errors and warnings that the checks report."""

from typing import NamedTuple

from grpokit.config.value_types import CheckName


class Finding(NamedTuple):
    """An error or a warning from one check."""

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

    def waived(finding: Finding) -> Finding:
        if finding.is_error and (finding.name in names or "all" in names):
            return finding._replace(is_error=False, is_waived=True)
        return finding

    return [waived(finding) for finding in findings]

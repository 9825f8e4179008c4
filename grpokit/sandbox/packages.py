"""Find the files of installed packages, so that a sandbox can be shown those and no others."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_distributions_by_module = cache(metadata.packages_distributions)


@cache
def _distributions(name: str) -> list[str]:
    """Return the distributions that a name stands for, whether it is pip's name or the one that is imported."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        return [metadata.distribution(name).name]
    return _distributions_by_module().get(name, [])


def is_installed(name: str) -> bool:
    return name in sys.stdlib_module_names or bool(_distributions(name))


@cache
def _paths(names: frozenset[str]) -> list[str]:
    waiting = [distribution for name in names for distribution in _distributions(name)]
    seen: set[str] = set()
    paths: set[str] = set()
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in seen or not _distributions(name):
            continue
        seen.add(name)
        package = metadata.distribution(name)
        tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
        paths |= {str(package.locate_file(top)) for top in tops}
        needs = map(Requirement, package.requires or ())
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return sorted(paths)


def package_paths(names: Iterable[str]) -> list[str]:
    """Return the top folders and files of these packages, and of all that they require."""
    wanted = frozenset(names) - sys.stdlib_module_names
    for name in sorted(wanted):
        if not is_installed(name):
            raise ValueError(f"the package {name} is not installed. Install it with pip")
    return _paths(wanted)

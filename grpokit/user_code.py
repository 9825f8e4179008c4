"""Import the user's own Python files by path, and explain one that will not import."""

import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokit.errors import InputError, first_line

INSTALLED = Path(__file__).resolve().parents[1]  # holds the recipes and rewards/ that came with this package


def user_line(error: BaseException) -> str:
    """The innermost place in a traceback that is the user's own code."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(INSTALLED / "grpokit"), sys.prefix + "/lib", sys.base_prefix + "/lib", "<")
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(libraries)), frames[-1])
    return f"{frame.filename}, line {frame.lineno}"


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{user_line(error)}: {first_line(error)}. Mend the file so that it imports.") from None


def _execute(spec: Any) -> ModuleType:
    if spec.name not in sys.modules:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[spec.name]


def _private_name(path: Path) -> str:
    return f"_grpokit_user_{zlib.crc32(bytes(path.resolve())):x}"


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Import a file by its path, whatever else has its name. It may import the files beside it."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with _explained():
        return _execute(importlib.util.spec_from_file_location(name or _private_name(path), path))


def import_folder(folder: Path) -> list[ModuleType]:
    """Import each public file of a folder, as a package with the folder's name unless that means something else."""
    loaded = sys.modules.get(folder.name)
    found: Any = loaded.__spec__ if loaded else importlib.util.find_spec(folder.name)
    places = [Path(place).resolve() for place in (found and found.submodule_search_locations) or []]
    replaces_ours = not loaded and places == [INSTALLED / folder.name] and (folder / "__init__.py").exists()
    name = folder.name if folder in places or replaces_ours else _private_name(folder)
    if (folder / "__init__.py").exists():
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
    with _explained():
        _execute(spec)
        importlib.invalidate_caches()
        stems = sorted(path.stem for path in folder.glob("*.py") if not path.name.startswith(("_", ".")))
        return [importlib.import_module(f"{name}.{stem}") for stem in stems]

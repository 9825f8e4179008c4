"""Import the user's own Python files by path, and explain one that will not import."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokit.errors import InputError, first_line, suggest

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


def library_folders(name: str) -> list[list[ModuleType]]:
    """The files of that folder in the working directory, and then those of the installed one."""
    # The user's folder is imported first, so that the name means it wherever it can.
    return [import_folder(folder) for folder in (Path(name).resolve(), INSTALLED / name) if folder.is_dir()]


def function_in_file(spec: str, key: str) -> Callable[..., Any]:
    """What path/to/file.py:name means, as the value of a config's key."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{key}: {file} is not a Python file. Relative paths start at {Path.cwd()}.")
    functions = {each: value for each, value in vars(import_file(path)).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{key}: {file} defines no function {name}.{suggest(name, functions)}")
    return functions[name]


def code_fingerprint(function: Callable[..., Any]) -> str | None:
    """Of the code in the function's file, without comments and layout. None where there is no such file."""
    try:
        source = Path(inspect.getfile(inspect.unwrap(function))).read_bytes()
        return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]
    except (TypeError, OSError, SyntaxError):
        return None

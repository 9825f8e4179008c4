"""Import the user's own Python files by path, and explain one that will not import."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import symtable
import sys
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from grpokit.console import note, warn
from grpokit.errors import InputError, first_line, suggest

INSTALLED = Path(__file__).resolve().parents[1]  # holds the recipes and rewards/ that came with this package


def user_line(error: BaseException) -> str:
    """Return the innermost place in a traceback that is the user's own code."""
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


def _import_from_folder(file: Path) -> ModuleType:
    """Import one file of a folder, in a package with the folder's name unless that name means something else."""
    folder, users = file.parent, Path(file.parent.name).resolve()
    loaded = sys.modules.get(folder.name)
    found: Any = loaded.__spec__ if loaded else importlib.util.find_spec(folder.name)
    places = [Path(place).resolve() for place in (found and found.submodule_search_locations) or []]
    # A package in the working directory has the first claim to the name, whichever is imported first.
    is_free = not loaded and places == [INSTALLED / folder.name] and (users / "__init__.py").exists()
    name = folder.name if (folder == users if is_free else folder in places) else _private_name(folder)
    if (folder / "__init__.py").exists():
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
    with _explained():
        _execute(spec)
        importlib.invalidate_caches()
        return importlib.import_module(f"{name}.{file.stem}")


@lru_cache(maxsize=256)
def _top_level_names(source: bytes) -> tuple[set[str], set[str]]:
    """Return the names that a file defines and those that it imports, without running it."""
    try:
        symbols = symtable.symtable(importlib.util.decode_source(source), "", "exec").get_symbols()
    except (SyntaxError, ValueError):  # importing it names that fault, if the name in question may be there
        return set(re.findall(r"(?m)^(?:async def|def|class) (\w+)", source.decode(errors="replace"))), set()
    return {each.get_name() for each in symbols if each.is_assigned()}, {
        each.get_name() for each in symbols if each.is_imported()
    }


def files_by_name(folder_name: str) -> dict[str, list[Path]]:
    """Map each public name in rewards/ or tools/ to the files that define it. No file is run.

    The folder in the working directory is preferred to the installed one. A reward may also be imported into a file.
    """
    found: dict[str, list[Path]] = {}
    for folder in (INSTALLED / folder_name, Path(folder_name).resolve()):
        defined, imported = defaultdict(list), dict[str, list[Path]]()
        for file in sorted(path for path in folder.glob("[!_.]*.py") if path.is_file()):
            own, others = _top_level_names(file.read_bytes())
            imported |= {name: [file] for name in others if name.endswith("_reward_func")}
            for name in own:
                defined[name].append(file)
        found |= imported | defined
    return {name: files for name, files in found.items() if not name.startswith("_")}


def function_in_folder(name: str, folder_name: str, key: str) -> Callable[..., object]:
    """Return the function or class with this name in rewards/ or tools/. Only the file that defines it is run."""
    known = files_by_name(folder_name)
    if known.get(name, [])[1:]:
        raise InputError(f"{key}: {known[name][0]} defines {name}, and so does {known[name][1].name}. Rename one.")
    if name not in known or not callable(function := getattr(_import_from_folder(known[name][0]), name, None)):
        raise InputError(
            f"{key}: {folder_name}/ has no {name}.{suggest(name, known.keys() - {name})} "
            "Name a public function there, or write path/to/file.py:function."
        )
    return function


def function_in_file(spec: str, key: str) -> Callable[..., object]:
    """Return the function that path/to/file.py:name means, as the value of a config's key."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{key}: {file} is not a Python file. Relative paths start at {Path.cwd()}.")
    functions = {each: value for each, value in vars(import_file(path)).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{key}: {file} defines no function {name}.{suggest(name, functions)}")
    return functions[name]


def function_named(spec: str, key: str) -> Callable[..., object]:
    """Return the function or class that a key names, by its file or by its name in rewards/ or tools/."""
    if ":" in spec:
        return function_in_file(spec, key)
    return function_in_folder(spec, "tools" if key in ("tools", "environment", "agent") else "rewards", key)


def code_fingerprint(function: Callable[..., object]) -> str | None:
    """Return a hash of the function's file without its comments and layout, or None if there is no such file."""
    try:
        source = Path(inspect.getfile(inspect.unwrap(function))).read_bytes()
        return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]
    except (TypeError, OSError, SyntaxError):
        return None


def import_script(name: str) -> ModuleType:
    """Import the user's edited copy in the working directory, or else the installed one."""
    path = Path(f"{name}.py").resolve()
    if not path.is_file():
        if not (path := INSTALLED / f"{name}.py").is_file():
            raise InputError(f"There is no {name}.py in {Path.cwd()}. Run the command from the folder that has it.")
    elif path.parent != INSTALLED and name not in sys.modules:
        note(f"Using {path}.")
    return import_file(path, name)


def auto_rules() -> SimpleNamespace:
    """Return the rules for unset keys: the installed ones, and over them those in the working directory's copy."""
    own, installed = import_script("auto_rules"), import_file(INSTALLED / "auto_rules.py")
    rules = {name: value for name, value in vars(own).items() if not name.startswith("_")}
    is_rule = {name: inspect.isfunction(rule) and rule.__module__ == own.__name__ for name, rule in rules.items()}
    if unknown := sorted(name for name in rules.keys() - vars(installed).keys() if is_rule[name]):
        _warn_of_unknown_rules(f"{own.__file__} has rules that no run asks for: {', '.join(unknown)}.")
    return SimpleNamespace(**vars(installed) | rules)


@cache
def _warn_of_unknown_rules(message: str) -> None:
    warn(f"{message} Delete the file, and run grpokit init for today's.")

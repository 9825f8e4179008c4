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
    own_frames = [frame for frame in frames if not frame.filename.startswith(libraries)]
    frame = (own_frames or frames)[-1]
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
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    with _explained():
        return _execute(importlib.util.spec_from_file_location(name or _private_name(path), path))


def _import_from_folder(file: Path) -> ModuleType:
    """Import one file of a folder, in a package with the folder's name unless that name means something else."""
    folder = file.parent
    local_folder = Path(folder.name).resolve()  # the one with the same name in the working directory
    loaded = sys.modules.get(folder.name)
    found: Any = loaded.__spec__ if loaded else importlib.util.find_spec(folder.name)
    search_locations = (found and found.submodule_search_locations) or []
    locations = [Path(location).resolve() for location in search_locations]
    # A package in the working directory has the first claim to the name, whichever is imported first.
    if not loaded and locations == [INSTALLED / folder.name] and (local_folder / "__init__.py").exists():
        owns_name = folder == local_folder
    else:
        owns_name = folder in locations
    name = folder.name if owns_name else _private_name(folder)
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
    except (SyntaxError, ValueError):
        # Guess the names. If one of them is asked for, importing the file reports the fault.
        guessed = re.findall(r"(?m)^(?:async def|def|class) (\w+)", source.decode(errors="replace"))
        return set(guessed), set()
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    imported = {symbol.get_name() for symbol in symbols if symbol.is_imported()}
    return defined, imported


def files_by_name(folder_name: str) -> dict[str, list[Path]]:
    """Map each public name in rewards/ or tools/ to the files that define it. No file is run.

    The folder in the working directory is preferred to the installed one. A reward may also be imported into a file.
    """
    found: dict[str, list[Path]] = {}
    for folder in (INSTALLED / folder_name, Path(folder_name).resolve()):
        defined: dict[str, list[Path]] = defaultdict(list)
        imported: dict[str, list[Path]] = {}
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
    files = known.get(name, [])
    if len(files) > 1:
        raise InputError(f"{key}: {files[0]} defines {name}, and so does {files[1].name}. Rename one.")
    function = getattr(_import_from_folder(files[0]), name, None) if files else None
    if not callable(function):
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
    module = import_file(path)
    functions = {attribute: value for attribute, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{key}: {file} defines no function {name}.{suggest(name, functions)}")
    return functions[name]


def function_named(spec: str, key: str) -> Callable[..., object]:
    """Return the function or class that a key names, by its file or by its name in rewards/ or tools/."""
    if ":" in spec:
        return function_in_file(spec, key)
    folder_name = "tools" if key in ("tools", "environment", "agent") else "rewards"
    return function_in_folder(spec, folder_name, key)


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
        path = INSTALLED / f"{name}.py"
        if not path.is_file():
            raise InputError(f"There is no {name}.py in {Path.cwd()}. Run the command from the folder that has it.")
    elif path.parent != INSTALLED and name not in sys.modules:
        note(f"Using {path}.")
    return import_file(path, name)


def auto_rules() -> SimpleNamespace:
    """Return the rules for unset keys: the installed ones, and over them those in the working directory's copy."""
    own = import_script("auto_rules")
    installed = import_file(INSTALLED / "auto_rules.py")
    rules = {name: value for name, value in vars(own).items() if not name.startswith("_")}
    is_rule = {name: inspect.isfunction(rule) and rule.__module__ == own.__name__ for name, rule in rules.items()}
    unknown = sorted(name for name in rules.keys() - vars(installed).keys() if is_rule[name])
    if unknown:
        _warn_of_unknown_rules(f"{own.__file__} has rules that no run asks for: {', '.join(unknown)}.")
    return SimpleNamespace(**vars(installed) | rules)


@cache
def _warn_of_unknown_rules(message: str) -> None:
    warn(f"{message} Delete the file, and run grpokit init for today's.")

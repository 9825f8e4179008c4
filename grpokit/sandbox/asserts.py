"""Read the Python source of a test: how it must be run, and what it needs from outside."""

import ast
import builtins
import re
import sys
import warnings
from typing import Literal, NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_USUAL_MODULES = {"np": "numpy", "pd": "pandas", "pytest": "pytest"}


class Test(NamedTuple):
    """The source of one test, and the way to run it."""

    # pytest runs both kinds of file. A "file" can pass in part, and a "whole file" passes only if all of it does.
    kind: Literal["statements", "whole file", "file"]
    source: str
    shares_changes: bool  # whether the test sees what the solution does to its arguments


class Needs(NamedTuple):
    """The names and modules that some test code needs from outside, and the classes that it defines."""

    names: list[str]  # the names that are used and never defined, or are imported from `solution`
    modules: dict[str, str]  # the modules that are used and never imported, by the name that they go by
    imports: set[str]
    import_lines: str  # the imports at the top level, which must work whatever the solution is
    classes: list[str]  # the classes that are defined, other than test classes


def parsed(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # old data sets have invalid escapes in their strings
        return ast.parse(source)


def definitions(tree: ast.Module) -> list[Definition]:
    return [node for node in tree.body if isinstance(node, Definition)]


def _is_test(node: Definition) -> bool:
    bases = " ".join(map(ast.unparse, getattr(node, "bases", ())))
    return node.name.lower().startswith("test") or "TestCase" in bases


def _asserts(tree: ast.AST) -> bool:
    """Say whether the code holds an assert, or a call such as `assertEqual` or `pytest.raises`."""
    if any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
        return True
    calls = (getattr(node.func, "attr", "") for node in ast.walk(tree) if isinstance(node, ast.Call))
    return bool(re.search("assert|raises", " ".join(calls)))


def read_test(source: str, is_file: bool = False) -> Test:
    """Decide how a test runs, so that every assert in it does. Otherwise any code would pass."""
    tree = parsed(source)
    if not _asserts(tree):
        raise ValueError(f"{source[:40]!r} asserts nothing, so any code would pass")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    tests = list(filter(_is_test, definitions(tree)))
    for inner in (node for test in tests for node in ast.walk(test)):
        if isinstance(inner, ast.AsyncFunctionDef) and _is_test(inner) and "IsolatedAsyncio" not in source:
            raise ValueError(f"nothing runs the asserts in {inner.name}; call asyncio.run in a plain function")
    is_plain = all(isinstance(node, ast.FunctionDef) and not (node.args.args or node.decorator_list) for node in tests)
    if any(node.name not in used for node in tests) and (is_file or not is_plain):
        return Test("file" if is_file else "whole file", source, shares_changes=True)
    for node in definitions(tree):
        if node.name not in used and (_asserts(node) or _is_test(node)):
            if not isinstance(node, ast.FunctionDef) or ast.unparse(node.args):
                raise ValueError(f"nothing runs the asserts in {node.name}; call it, or set entry_point")
            source += f"\n{node.name}()"
    only_asserts = all(isinstance(node, ast.Assert) for node in tree.body)
    return Test("statements", source, shares_changes=not only_asserts)


def needs_of_source(sources: list[str]) -> Needs:
    nodes = [node for source in sources for node in ast.walk(parsed(source)) if not isinstance(node, ast.Constant)]
    used: dict[str, None] = {}  # an ordered set
    owners: set[str] = set()  # the names that have an attribute taken, as a module would
    asked: list[str] = []  # the names that are imported from `solution`
    imports: set[str] = set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Load()):
                used[name] = None
            case ast.Attribute(ast.Name(name)):
                owners.add(name)
            case ast.Import(aliases):
                imports |= {alias.name.partition(".")[0] for alias in aliases}
            case ast.ImportFrom("solution", aliases):
                asked += [alias.name for alias in aliases if alias.name != "*"]
            case ast.ImportFrom(module):
                imports.add((module or "solution").partition(".")[0])

    defined = set(dir(builtins))
    defined |= {node.name for node in nodes if isinstance(node, Definition) and node.col_offset == 0}
    defined |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    free = [name for name in used if name not in defined and not name.startswith("__")]

    known = {name: name for name in sys.stdlib_module_names} | _USUAL_MODULES
    modules = {name: known[name] for name in free if name in owners and name in known}
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef) and not _is_test(node)]
    names = [name for name in dict.fromkeys([*asked, *free]) if name not in modules]
    top_imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset == 0)
    lines = [
        line for line in map(ast.unparse, top_imports) if not re.search(r"\b(?:solution|__future__)\b|^from \.", line)
    ]
    imports = (imports | set(modules.values())) - {"solution"}
    return Needs(names, modules, imports, "\n".join(lines), classes)

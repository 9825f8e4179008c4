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
    kind: Literal[
        "statements", "whole file", "file"
    ]  # pytest runs a file, and a whole one passes only if all of it does
    source: str
    shares_changes: bool  # whether the test sees what the solution does to its arguments


class Needs(NamedTuple):
    names: list[str]  # that are used and never defined, or are imported from `solution`
    modules: dict[str, str]  # that are used and never imported, by the name that they go by
    imports: set[str]
    import_lines: str  # those at the top level, which must work whatever the solution is
    classes: list[str]  # that are defined, and are no tests


def parsed(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes in old data sets
        return ast.parse(source)


def definitions(tree: ast.Module) -> list[Definition]:
    return [node for node in tree.body if isinstance(node, Definition)]


def _is_test(node: Definition) -> bool:
    bases = " ".join(map(ast.unparse, getattr(node, "bases", ())))
    return node.name.lower().startswith("test") or "TestCase" in bases


def _asserts(tree: ast.AST) -> bool:
    """Say whether the code holds an assert, or a call such as `assertEqual` or `pytest.raises`."""
    calls = (getattr(node.func, "attr", "") for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(isinstance(node, ast.Assert) for node in ast.walk(tree)) or bool(
        re.search("assert|raises", " ".join(calls))
    )


def read_test(source: str, is_file: bool = False) -> Test:
    """Decide how a test runs, so that every assert in it does. Otherwise any code would pass."""
    if not _asserts(tree := parsed(source)):
        raise ValueError(f"{source[:40]!r} asserts nothing, so any code would pass")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    tests = list(filter(_is_test, definitions(tree)))
    for inner in (each for test in tests for each in ast.walk(test)):
        if isinstance(inner, ast.AsyncFunctionDef) and _is_test(inner) and "IsolatedAsyncio" not in source:
            raise ValueError(f"nothing runs the asserts in {inner.name}; call asyncio.run in a plain function")
    is_plain = all(isinstance(node, ast.FunctionDef) and not (node.args.args or node.decorator_list) for node in tests)
    if any(node.name not in used for node in tests) and (is_file or not is_plain):
        return Test("file" if is_file else "whole file", source, True)
    for node in definitions(tree):
        if node.name not in used and (_asserts(node) or _is_test(node)):
            if not isinstance(node, ast.FunctionDef) or ast.unparse(node.args):
                raise ValueError(f"nothing runs the asserts in {node.name}; call it, or set entry_point")
            source += f"\n{node.name}()"
    return Test("statements", source, not all(isinstance(node, ast.Assert) for node in tree.body))


def needs_of_source(sources: list[str]) -> Needs:
    nodes = [node for source in sources for node in ast.walk(parsed(source)) if not isinstance(node, ast.Constant)]
    used, owners, defined, asked, imports = dict[str, None](), set(), set(dir(builtins)), [], set()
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
    defined |= {node.name for node in nodes if isinstance(node, Definition) and node.col_offset == 0}
    defined |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    free = [name for name in used if name not in defined and not name.startswith("__")]
    known = {name: name for name in sys.stdlib_module_names} | _USUAL_MODULES
    modules = {name: known[name] for name in free if name in owners and name in known}
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef) and not _is_test(node)]
    names = [name for name in dict.fromkeys([*asked, *free]) if name not in modules]
    tops = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset == 0)
    lines = [line for line in map(ast.unparse, tops) if not re.search(r"\b(?:solution|__future__)\b|^from \.", line)]
    return Needs(names, modules, (imports | set(modules.values())) - {"solution"}, "\n".join(lines), classes)

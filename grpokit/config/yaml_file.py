"""Parse YAML as people mean it, within limits."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from grpokit.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 20_000  # counted with every alias expanded


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that limits the depth of nesting."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"more than {MAX_DEPTH} levels of nesting", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 wants a dot and a signed exponent, so it takes 5e-6 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _check(root: yaml.Node) -> None:
    """Refuse alias bombs, cycles and repeated keys."""
    pending = [(root, 1)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"more than {MAX_DEPTH} levels of nesting", problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
                pending.append((value, depth + 1))
    raise yaml.MarkedYAMLError(problem=f"more than {MAX_VALUES:,} values", problem_mark=root.start_mark)


def _as_text(loader: _Loader, node: yaml.Node) -> object:
    """Keep scalars as they were typed, for the key's own type to interpret: `no` or `007` may be text."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(loader, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {key.value: _as_text(loader, value) for key, value in node.value}
    return None if node.tag.endswith(":null") else node.value


def parse_yaml(text: str, source: str, untyped: Collection[str]) -> dict[str, tuple[object, int]]:
    """Return each key's value and line. YAML guesses the types only under the keys in `untyped`."""
    try:
        # Text copied from a web page may come in a code fence, and with no-break spaces after its keys.
        text = re.sub(r"(?m)^( *\w+:)\xa0", r"\1 ", text)
        text = re.sub(r"(?m)^```\w*$", "", text)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="expected lines of `key: value`", problem_mark=root.start_mark)
        _check(root)
        loader.flatten_mapping(root)
        values = {}
        for key, node in root.value:
            value = loader.construct_object(node, deep=True) if key.value in untyped else _as_text(loader, node)
            values[key.value] = (value, key.start_mark.line + 1)
        return values
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Mend the YAML there."
        raise InputError(f"{source}, line {line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}. Mend the YAML.") from None

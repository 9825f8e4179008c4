"""Rules about the code itself. `make lint` checks the direction of imports."""

import re

import grpokit
from tests.tiny import ROOT

TRAINERS = [name for name in grpokit.__all__ if name.endswith("Trainer")]


def test_only_one_module_overrides_private_methods_of_upstream_trainers():
    overriding = set()
    for name in TRAINERS:
        classes = getattr(grpokit, name).__mro__
        ours = [cls for cls in classes if cls.__module__.startswith("grpokit.")]
        private = {key for cls in classes if cls not in ours for key in vars(cls) if re.match("_[a-z]", key)}
        overriding |= {cls.__module__ for cls in ours if private & vars(cls).keys()}
    assert overriding == {"grpokit.upstream.overrides"}


def test_the_reference_names_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in grpokit.__all__ if not (getattr(grpokit, name) and re.search(rf"`{name}\b", page))] == []


def test_the_recipe_is_short_and_touches_no_private_name():
    source = (ROOT / "train_grpo.py").read_text()
    assert len(source.splitlines()) <= 250
    assert set(re.findall(r"grpokit\.(\w+)", source)) <= set(grpokit.__all__)
    assert not re.findall(r"\._[a-z]\w*", source)

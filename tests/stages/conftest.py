import pytest

from tests.tiny import colour_keys, settings


@pytest.fixture
def colours(tmp_path):
    return colour_keys(tmp_path)


@pytest.fixture
def keys(tiny_model, tmp_path):
    """The keys of a tiny run, with the validation rows that ship."""
    return lambda **overrides: settings(tiny_model, tmp_path, **{"validation_rows": None} | overrides)

import pytest

from tests.recipes.keys import recipe_keys


@pytest.fixture
def keys(tiny_model, tmp_path):
    return lambda variant, **overrides: recipe_keys(variant, tiny_model, tmp_path, **overrides)

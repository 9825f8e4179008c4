import pytest

from tests.tiny import colour_keys


@pytest.fixture
def colours(tmp_path):
    return colour_keys(tmp_path)

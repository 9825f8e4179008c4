from functools import cache

import pytest

from tests.images.tiny_vision import save_vision_model, write_pictured


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("grpokit.data.images.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def pictured(vision_model, tmp_path):
    """The keys that put a run on a tiny model that takes images, and on rows that have some."""
    return lambda family="smolvlm": {"model_name": vision_model(family), "train_data_path": write_pictured(tmp_path)}

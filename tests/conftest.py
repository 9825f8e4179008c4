import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

hypothesis_settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis_settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """accelerate collects garbage in every run, and going through the libraries' objects took a third of a tiny one."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and cases beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def program():
    """Find a program that some tests need, such as chromium."""

    def find(name):
        skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        return shutil.which(name) or skip(f"{name} is not on the PATH")

    return find


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def keys(tiny_model, tmp_path):
    """Build the keys of a tiny run, with overrides."""
    from tests.tiny import settings

    return lambda **overrides: settings(tiny_model, tmp_path, **overrides)


@pytest.fixture
def train(keys):
    """Run the whole recipe on the tiny model, and return the run folder."""
    import train_grpo
    from conf_train import load_config

    def run(**overrides):
        config = load_config(**keys(**overrides))
        train_grpo.main(config)
        return Path(config.output_dir)

    return run


@pytest.fixture
def refusal(capsys):
    """Call something that must exit with status 2, and return its one message."""

    def call(function, *args, **kwargs):
        with pytest.raises(SystemExit) as stop:
            function(*args, **kwargs)
        errors = capsys.readouterr().err
        assert stop.value.code == 2
        assert errors.count("error: ") == 1
        assert "Traceback" not in errors
        return errors.partition("error: ")[2]

    return call

import json
import shutil

import pytest

from grpokit.engines import completion_cache
from grpokit.engines.native import NativeEngine
from tests.tiny import ROOT


@pytest.fixture
def first_score(train, tmp_path, monkeypatch):
    """Train, and return the results before training, and how many scores of the held-out rows were generated."""
    monkeypatch.setattr(completion_cache, "MIN_SECONDS", 0)
    monkeypatch.setattr(completion_cache, "cache_folder", lambda: tmp_path / "cache")
    generate, batches = NativeEngine.generate, []

    def counted(engine, prompts, sampling):
        batches.append(len(prompts))
        return generate(engine, prompts, sampling)

    monkeypatch.setattr(NativeEngine, "generate", counted)

    def run(**keys):
        batches.clear()
        data = {"train_data_path": ROOT / "data/train.jsonl", "eval_data_path": ROOT / "data/test.jsonl"}
        folder = train(**data | {"max_eval_rows": 11, "max_train_rows": 8, "max_steps": 1, "overwrite": True} | keys)
        return json.loads((folder / "eval_before.json").read_text())["problems"], batches.count(11)

    return run


def test_a_second_try_reuses_the_first_score_unless_something_that_decides_it_has_changed(first_score, tmp_path):
    results, scores = first_score()
    assert scores == 2
    assert first_score(learning_rate=0.1, lora_rank=8) == (results, 1)
    adapter = shutil.copytree(tmp_path / "run/adapter", tmp_path / "adapter")
    for change in ({"init_adapter": adapter, "lora_rank": 8}, {"system_prompt": "Add."}, {"max_completion_length": 9}):
        assert first_score(**change)[1] == 2
    for file in (tmp_path / "cache/completions").iterdir():
        file.write_text("[[")
    assert first_score() == (results, 2)

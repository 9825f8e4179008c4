"""With images, each engine and the update agree with the model's own forward pass, and with stock TRL."""

import os
import subprocess
import sys

import pytest
import torch

from conf_train import load_config
from grpokit.data.dataset import load_dataset
from grpokit.data.images import open_image
from grpokit.engines.generate import GenerateEngine
from grpokit.engines.native import NativeEngine
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import rollouts_of
from tests.images.stock import DATASET, OPTIONS, lora_model
from tests.images.tiny_vision import FAMILIES
from tests.rollout.scripted import sampler_for
from tests.tiny import ROOT, read_lines, saved_weights
from tests.training.fixed_runs import FixedEngine, assert_close
from tests.training.stock_gradients import Recorder, reward
from tests.training.test_same_gradient import STOCK_TRL
from train_grpo import ModelTrainer


@pytest.mark.parametrize("family", FAMILIES)
def test_each_engine_reports_what_the_processor_and_the_model_give(keys, pictured, family):
    sampler = sampler_for(given := keys(**pictured(family), vision=True))
    model, codec, rows = (
        sampler.model,
        sampler.codec,
        list(load_dataset(given["train_data_path"], load_config(**given))),
    )
    assert (sampler.why_not_packed, sampler.engine.name) == (None, "native")
    for sampler.engine in (NativeEngine(model), NativeEngine(model, static=True), GenerateEngine(model, 0)):
        groups = collect(sampler, rows[:4], 3)
        for group in groups:
            images = [list(map(open_image, group.problem["images"]))] if group.problem["images"] else None
            inputs = codec.processor(text=[codec.render(group.problem["prompt"])], images=images, return_tensors="pt")
            for rollout in group.rollouts:
                assert codec.known(rollout.prompt_ids) == inputs["input_ids"][0].tolist()
                ids = torch.tensor([rollout.token_ids])
                tails = {
                    "input_ids": ids,
                    "attention_mask": ids * 0 + 1,
                    "token_type_ids": ids * 0,
                    "mm_token_type_ids": ids * 0,
                }
                whole = {name: torch.cat([x, tails[name]], 1) if name in tails else x for name, x in inputs.items()}
                with torch.no_grad():
                    plain = model(**whole).logits[0, -ids.shape[1] - 1 : -1].log_softmax(-1).gather(1, ids.T)[:, 0]
                torch.testing.assert_close(torch.tensor(rollout.turns[0].logprobs), plain, atol=1e-4, rtol=0)
        assert len({tuple(each.prompt_ids) for each in rollouts_of(groups)}) == 4


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl"])
def test_the_trainer_agrees_with_the_sampler(train, pictured, family, capsys):
    """Qwen3-VL adds its images to later layers too, so it must take the plain path."""
    for row in read_lines(train(**pictured(family), gradient_accumulation_steps=4) / "metrics.jsonl"):
        assert row["sampling/sampling_logp_difference/max"] < 1e-4 < row["grad_norm"]
    assert ("plain, padded path" in capsys.readouterr().err) == (family == "qwen3_vl")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    if not STOCK_TRL.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{STOCK_TRL} is missing: run `make test`")
    command = [sys.executable, "-m", "tests.images.stock", folder := tmp_path_factory.mktemp("stock")]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(STOCK_TRL)})
    return torch.load(folder / "stock.pt")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_stock_trls_and_each_image_is_encoded_once(stock, tmp_path, family, packed):
    keys = {"model_name": "-", "train_data_path": "-", "backend": "transformers", "dtype": "float32", "warmup_ratio": 0}
    recipe = ModelTrainer(
        load_config(**keys, output_dir=tmp_path, trl_options=OPTIONS, keep_prompts=True, max_seq_length=200)
    )
    (model, processor), recorder, runs = lora_model(family), Recorder(), []
    recipe.load_rewards, dataset = lambda: [reward], recipe.load_data(DATASET)
    trainer = recipe.make_trainer(model, processor, dataset)
    trainer.add_callback(recorder)
    trainer.sampler.engine, trainer.token_budget = FixedEngine(model, None), trainer.token_budget if packed else None
    model.get_encoder("image").register_forward_hook(lambda *_: runs.append(1))
    trainer.train()
    for gradient, expected in zip(recorder.gradients, stock[family], strict=True):
        assert_close(gradient, expected)
    assert len(runs) == 8


def test_an_unfrozen_tower_learns_and_the_sampler_follows_it(train, pictured):
    run = train(**pictured(), freeze_vision=False, beta=0.1)
    assert any(
        "vision_model" in name and "lora_B" in name and value.any() for name, value in saved_weights(run).items()
    )
    assert all(row["sampling/sampling_logp_difference/max"] < 1e-4 for row in read_lines(run / "metrics.jsonl"))

"""Each proof catches a planted fault, and the run goes on along the plain path."""

import json
import random
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from conf_train import load_config
from grpokit.engines.interface import Completion
from grpokit.engines.native import NativeEngine
from grpokit.forward.packing import PackedRow
from grpokit.models import plan
from grpokit.rollout import sampler
from grpokit.training import update_proofs as pass_proofs
from tests.tiny import read_lines
from train_grpo import ModelTrainer


def record(run):
    return json.loads((run / "run.json").read_text())


class OwnCopy:
    """An engine that holds its own weights, as vLLM does, and has no fault."""

    name = "vllm"

    def __init__(self, config, model):
        self.model, self.copies = model, []

    def copy(self):
        return deepcopy(self.model)

    def generate(self, prompts, sampling):
        self.copies.append(self.copy())
        return NativeEngine(self.copies[-1]).generate(prompts, sampling)


class Rounding(OwnCopy):
    def copy(self):
        """Add the adapter's change as bfloat16 would, to weights that otherwise stay exact."""
        base, merged = deepcopy(self.model).unload(), deepcopy(self.model).merge_and_unload()
        for plain, changed in zip(base.parameters(), merged.parameters(), strict=True):
            rounded = plain.data.bfloat16().float()
            plain.data += (rounded + (changed - plain)).bfloat16().float() - rounded
        return base


class Stale(OwnCopy):
    def copy(self):
        return self.copies[0] if self.copies else super().copy()


class Stuck(OwnCopy):
    def copy(self):
        return self.copies[1] if self.copies[1:] else super().copy()


class Masked(OwnCopy):
    def generate(self, prompts, sampling):
        found = super().generate(prompts, sampling)
        is_masked = sampling.grammar or sampling.top_k
        return [Completion(done.token_ids, [0.0] * len(done.token_ids)) for done in found] if is_masked else found


class Broken(OwnCopy):
    def __init__(self, config, model):
        raise RuntimeError("Engine core initialization failed")


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setattr(plan, "_why_no_vllm", lambda *arguments: None)

    def use(cls):
        monkeypatch.setattr(sampler, "VllmEngine", cls)

    return use


def labelled(tmp_path):
    rows = (json.dumps({"question": f"Item {n}", "answer": ["red", "blue"][n % 2]}) for n in range(20))
    (tmp_path / "labels.jsonl").write_text("\n".join(rows))
    return {"train_data_path": tmp_path / "labels.jsonl", "labels": ["red", "blue"], "warm_start": False}


@pytest.mark.parametrize(
    ("engine", "changes", "cause"),
    [
        (Rounding, {}, "does not follow a change"),
        (Stale, {}, "does not follow a change"),
        (Stuck, {}, "does not follow the weights back"),
        (Masked, {"top_k": 5}, "under a filter"),
        (Masked, labelled, "under a grammar"),
        (Broken, {}, "Engine core initialization failed"),
    ],
)
def test_a_faulty_vllm_gives_way_to_our_engine(vllm, train, tmp_path, capsys, engine, changes, cause):
    vllm(engine)
    run = train(**changes(tmp_path) if callable(changes) else changes, max_steps=1)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "auto leaves it out" in line)
    assert cause in line
    assert cause in record(run)["proofs"]["vllm"]["finding"]
    assert record(run)["chosen"]["rollout_engine"] == "native"
    assert read_lines(run / "metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 1e-3


def test_a_continued_run_keeps_its_choice_until_the_user_asks_for_the_path(vllm, train, refusal):
    vllm(Stale)
    train(max_steps=1)
    assert "does not follow" in refusal(train, use_vllm=True)
    vllm(OwnCopy)
    assert record(train())["chosen"]["rollout_engine"] == "native"
    assert record(train(max_steps=3, use_vllm=True))["chosen"]["rollout_engine"] == "vllm"


def test_our_own_engine_gives_way_to_the_models_generate(train, monkeypatch):
    generate = NativeEngine.generate

    def wrong(self, prompts, sampling):
        return [replace(done, logprobs=[-20.0] * 3) for done in generate(self, prompts, sampling)]

    monkeypatch.setattr(NativeEngine, "generate", wrong)
    assert record(train(max_steps=1))["chosen"]["rollout_engine"] == "hf"


@pytest.mark.parametrize("fault", ["crash", "wrong gradient"])
def test_a_packed_pass_that_fails_only_in_training_gives_way_to_padding(train, tmp_path, monkeypatch, fault):
    keys = {"gradient_checkpointing": True, "max_steps": 1}
    expected, attend, seen = train(**keys, output_dir=tmp_path / "healthy"), PackedRow.attend, set()

    def faulty(self, layer, query, key, value, *options):
        if getattr(layer, "training", False):
            if fault == "crash" and (self, layer) in seen:  # checkpointing runs it again
                raise RuntimeError("Recomputed values differ")
            seen.add((self, layer))
            key = key if fault == "crash" else key.detach()
        return attend(self, layer, query, key, value, *options)

    monkeypatch.setattr(PackedRow, "attend", faulty)
    run = train(**keys)
    assert record(expected)["proofs"]["packed gradient"]["passed"]
    assert (record(run)["chosen"]["token_budget"], record(run)["proofs"]["packed gradient"]["passed"]) == (None, False)
    found, wanted = (read_lines(each / "metrics.jsonl")[0]["grad_norm"] for each in (run, expected))
    assert found == pytest.approx(wanted, rel=1e-3)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Have each pass of the proofs call a function with its examples and its layout first."""
    backward = pass_proofs._backward
    monkeypatch.setattr(pass_proofs, "runs_costly_proofs", lambda device: True)

    def before_each(function):
        monkeypatch.setattr(pass_proofs, "_backward", lambda *each: (function(*each[1:]), backward(*each)))

    return before_each


@pytest.mark.parametrize("slow_layout", [True, False])
def test_the_faster_layout_is_taken(as_on_a_gpu, train, monkeypatch, slow_layout):
    clock = [0.0]
    monkeypatch.setattr(pass_proofs, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    as_on_a_gpu(lambda examples, packed: clock.__setitem__(0, clock[0] + (10 if packed == slow_layout else 1)))
    assert (record(train(max_steps=1))["chosen"]["token_budget"] is None) == slow_layout


def test_passes_shrink_until_they_fit_unless_the_user_has_sized_them(as_on_a_gpu, train, refusal, monkeypatch):
    def run_out(examples, packed):
        if sum(len(example["input_ids"]) for example in examples) > 300:
            raise torch.OutOfMemoryError

    as_on_a_gpu(run_out)
    monkeypatch.setattr(pass_proofs, "_prove_speed", lambda *_: "")
    assert record(train(max_seq_length=190, max_steps=1))["chosen"]["token_budget"] == 190
    assert "760 tokens does not fit" in refusal(train, max_seq_length=190, max_tokens_per_pass=760)


@pytest.mark.parametrize("changes", [{"lora_dropout": 0.1, "top_k": 5}, {"full_finetuning": True}])
def test_the_proofs_change_no_weight_and_no_random_state(as_on_a_gpu, keys, changes):
    recipe = ModelTrainer(load_config(**keys(**changes)))
    model, tokenizer = recipe.load_model()
    trainer = recipe.make_trainer(model, tokenizer, recipe.check(recipe.load_data(recipe.config.train_data_path))[0])
    loaded = recipe.load_model()[0].state_dict()
    states = torch.get_rng_state(), random.getstate()
    recipe.plan.proofs.results.clear()
    sampler.make_sampler(recipe.config, recipe.plan, model, tokenizer, trains=True)
    pass_proofs.choose_layout(trainer.runner, recipe.config, trainer.train_rows, None)
    assert {"native", "packed gradient", "packed speed", "largest pass"} <= recipe.plan.proofs.results.keys()
    assert (torch.get_rng_state().equal(states[0]), random.getstate() == states[1]) == (True, True)
    torch.testing.assert_close(model.state_dict(), loaded, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())

"""Two ranks over gloo, under each kind of sharding."""

import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conf_train import load_config
from grpokit import GroupTrainer, InputError
from grpokit.evaluation import held_out
from grpokit.files import digest
from grpokit.training.step_trainer import StepTrainer
from tests import processes
from tests.rollout.scripted import Dialogue
from tests.tiny import ROOT, assert_same_weights, colour_keys, read_lines, save_model, saved_weights, write_lines
from train_grpo import ModelTrainer

TOYS = ROOT / "tests/toy_rewards.py"
SHARDINGS = ["ddp", "fsdp2", "zero2", "zero3"]


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@pytest.mark.parametrize(
    ("sharding", "overrides"),
    [
        *((sharding, {}) for sharding in SHARDINGS),
        ("zero1", {"offload": True, "max_grad_norm": 0.05}),
        ("fsdp2", {"beta": 0.5, "gradient_checkpointing": True, "max_grad_norm": 0.05}),
        ("zero3", {"beta": 0.5, "gradient_checkpointing": True, "offload": True}),
        ("fsdp2", {"full_finetuning": True, "beta": 0.5}),
        ("zero3", {"full_finetuning": True}),
    ],
    ids=str,
)
def test_two_ranks_have_the_gradient_of_one(keys, tmp_path, sharding, overrides):
    """With plain SGD, the change in the weights is the sum of the gradients. In step 2 one rank has no signal."""
    operations = ["add", "add", "divide", "multiply", "divide", "divide", "add", "multiply"]
    rows = [{"question": "How many? " * (n + 1), "answer": n, "operation": name} for n, name in enumerate(operations)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = keys(
        model_name=save_model(tmp_path / "tied", tie_word_embeddings=True),
        train_data_path=tmp_path / "rows.jsonl",
        reward_funcs=[f"{TOYS}:checksum_of_sums"],
        trl_options={"shuffle_dataset": False},
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_tokens_per_pass=60,  # so that the ranks have different numbers of passes
    )
    config |= overrides
    alone = config | {"output_dir": tmp_path / "one", "gradient_accumulation_steps": 4, "offload": False}
    processes.finished(processes.train_on_fixed_completions, alone, log=tmp_path / "log")
    processes.finished(
        processes.train_on_fixed_completions, config | {"sharding": sharding}, log=tmp_path / "log", ranks=2
    )

    recipe = ModelTrainer(load_config(**alone))
    recipe.save_model(*recipe.load_model(), tmp_path / "start/adapter")
    start, one, two = (flat(saved_weights(tmp_path / name)) for name in ("start", "one", "run"))
    assert json.loads((tmp_path / "run/run.json").read_text())["chosen"]["sharding"] == sharding
    assert not any(sample["advantage"] for sample in read_lines(tmp_path / "run/samples.jsonl")[16:24])
    assert (two - one).norm() < 1e-4 * (one - start).norm()


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_run_stops_on_one_ranks_signal_resumes_and_saves_an_adapter_for_plain_peft(keys, tmp_path, sharding):
    (tmp_path / "flag").touch()
    options = {"signals_itself": {"flag": str(tmp_path / "flag"), "number": int(signal.SIGTERM), "rank": "1"}}
    config = keys(
        sharding=sharding,
        reward_funcs=[f"{TOYS}:signals_itself"],
        reward_options=options,
        num_generations=16,  # one group across both ranks
        max_steps=4,
        eval_fraction=0.035,
        eval_steps=3,
    )
    log, run = tmp_path / "log", tmp_path / "run"
    assert processes.finished(processes.train, config, log=log, ranks=2, status=1).count("saved at step 2") == 1
    (tmp_path / "flag").unlink()
    output = processes.finished(processes.train, config, log=log, ranks=2)
    assert [output.count(line) for line in ("from step 2", "step 4/4", "held-out problems right", "Saved the")] == [
        1
    ] * 4
    assert "rollout_engine native" in output
    assert "plain, padded path" not in output

    processes.finished(processes.train, config | {"output_dir": tmp_path / "unbroken"}, log=log, ranks=2)
    assert_same_weights(run, tmp_path / "unbroken")
    completions = [sample["completion"] for sample in read_lines(run / "samples.jsonl")]
    assert len(completions) == 4 * 16
    assert completions[:8] != completions[8:16]
    assert json.loads((run / "eval_after.json").read_text())["n"] == 5
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(config["model_name"]), run / "adapter")
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp2"])
def test_episodes_of_unequal_length_keep_the_ranks_in_step_and_resume(keys, tmp_path, sharding):
    config = keys(environment=Dialogue, sharding=sharding, lr_scheduler_type="constant", eval_fraction=0.015)
    config["reward_funcs"] += [f"{TOYS}:replies"]
    for overrides in ({"max_steps": 1}, {}, {"output_dir": tmp_path / "unbroken"}):
        processes.finished(processes.train, config | overrides, log=tmp_path / "log", ranks=2)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert (
        max(row["sampling/sampling_logp_difference/max"] for row in read_lines(tmp_path / "run/metrics.jsonl")) < 1e-4
    )
    samples = read_lines(tmp_path / "run/samples.jsonl")
    assert {(len(each["completion"]), each["rewards"]["replies"]) for each in samples} == {(1, 1), (3, 2), (5, 3)}


@pytest.mark.parametrize("buffering", [{"num_iterations": 2}, {"max_staleness": 1}])
def test_each_rank_gets_its_buffered_rollout_back(keys, tmp_path, buffering):
    config = keys(**buffering, lr_scheduler_type="constant")
    for overrides in ({"max_steps": 1}, {}, {"output_dir": tmp_path / "unbroken"}):
        processes.finished(processes.train, config | overrides, log=tmp_path / "log", ranks=2)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_one_ranks_failing_reward_stops_both_and_another_number_of_ranks_is_refused(keys, train, refusal, tmp_path):
    options = {"fails_at_step": {"flag": str(tmp_path), "rank": "1"}}
    config = {"reward_funcs": [f"{TOYS}:fails_at_step"], "reward_options": options, "max_steps": 3}
    output = processes.finished(processes.train, keys(**config), log=tmp_path / "log", ranks=2, status=2)
    assert "KeyError: “'boom'”" in output
    assert "saved at step 2" in output
    assert "its number of processes was 2, and is now 1" in refusal(train, **config)


def train_into_nan(keys):
    real = GroupTrainer.mean_loss
    GroupTrainer.mean_loss = lambda self, *args: real(self, *args) * (math.nan if self.state.global_step else 1)
    processes.train(keys)


def test_deepspeed_applies_no_gradient_that_is_not_finite_and_loads_no_pickled_code(keys, tmp_path):
    config, log = keys(sharding="zero2", save_steps=1), tmp_path / "log"
    output = processes.finished(train_into_nan, config, log=log, ranks=2, status=1)
    assert "The gradient of step 2 is not finite" in output
    assert "checkpoint-1 is intact" in output

    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    checkpoint = tmp_path / "run/checkpoint-1"
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    name = next(name for name in manifest["files"] if name.endswith("model_states.pt"))
    torch.save(Payload(), checkpoint / name)
    manifest["files"][name] = digest(checkpoint / name)
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))
    assert "Weights only load failed" in processes.finished(processes.train, config, log=log, ranks=2, status=1)
    assert not (tmp_path / "ran").exists()


def train_in_a_folder_of_ones_own(keys):
    processes.train(keys | {"output_dir": f"{keys['output_dir']}{os.environ['RANK']}"})


def test_machines_that_share_no_folder_are_told_so(keys, tmp_path):
    output = processes.finished(train_in_a_folder_of_ones_own, keys(), log=tmp_path / "log", ranks=2, status=2)
    assert "Put it on a shared file system" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backend": "unsloth", "use_vllm": True, "sharding": "fsdp2"}, "Unsloth and its vLLM do not take sharding"),
        ({"load_in_4bit": True, "sharding": "zero3"}, "cannot split 4-bit weights"),
        ({"load_in_4bit": True, "full_finetuning": True}, "cannot train 4-bit weights"),
        ({"offload": True}, "offload needs something to offload"),
        ({"optim": "paged_adamw_8bit", "sharding": "zero2"}, "cannot work on sharded weights"),
        ({"vllm_server_base_url": "http://127.0.0.1:8000", "rollout_engine": "hf"}, "vllm_server_base_url needs"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_the_config(keys, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(**keys(**overrides))


def train_and_record_the_peak(keys):
    """Beyond what the libraries take once they have trained a tiny model."""
    held_out.ORDINARY_TOKENS[False] = 2  # each token gathers the whole model once
    processes.train(
        keys | {"model_name": keys["model_name"].with_name("tiny"), "output_dir": f"{keys['output_dir']}-0"}
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    processes.train(keys)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    Path(keys["output_dir"], f"peak-{os.environ['RANK']}").write_text(str(peak - before))


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "tiny")
    save_model(folder / "large", hidden_size=512, intermediate_size=4096, num_hidden_layers=24)
    yield folder / "large"
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_no_rank_ever_holds_the_whole_model(keys, large_model, tmp_path, sharding):
    """From loading, through a held-out score and a step, to saving."""
    short = {"max_steps": 1, "max_completion_length": 2, "gradient_accumulation_steps": 1, "num_generations": 2}
    config = keys(model_name=large_model, sharding=sharding, **short, per_device_train_batch_size=2, eval_fraction=0.01)
    config |= {"gradient_checkpointing": True, "lora_target_modules": ["q_proj"], "rollout_engine": "hf"}
    prompts = write_lines(tmp_path / "own.jsonl", [{"question": f"{letter}?"} for letter in "ABCDEFGH"])
    config |= {"validation_rows": 2, "retain_data_path": prompts}
    processes.finished(train_and_record_the_peak, config, log=tmp_path / "log", ranks=2)
    whole = (large_model / "model.safetensors").stat().st_size
    shares = [int(file.read_text()) / whole for file in (tmp_path / "run").glob("peak-*")]
    print(f"Under {sharding}, the ranks' peaks are {shares} of the model's {whole / 1e9:.2f} GB.")
    assert (len(shares), max(shares) < 0.9) == (2, True), shares


def test_the_vision_tower_of_gemma_3_does_not_stop_ddp(keys, tmp_path):
    config = keys(model_name=save_model(tmp_path / "gemma", "gemma3_with_vision"))
    assert "step 2/2" in processes.finished(processes.train, config, log=tmp_path / "log", ranks=2)


def use_the_model_before_training(keys):
    model, ids = ModelTrainer(load_config(**keys)).load_model()[0], torch.arange(20)[None]
    assert torch.equal(model(ids).logits, AutoModelForCausalLM.from_pretrained(keys["model_name"])(ids).logits)


def test_a_model_that_waits_to_be_sharded_is_the_pretrained_one_if_a_program_runs_it(keys, tmp_path):
    processes.finished(use_the_model_before_training, keys(sharding="fsdp2"), log=tmp_path / "log", ranks=2)


def train_until_killed(keys, trainer_name, step):
    real = StepTrainer.take_step

    def take_step(self, model):
        if (type(self).__name__, self.state.global_step) == (trainer_name, step):
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, model)

    StepTrainer.take_step = take_step
    processes.train(keys)


@pytest.mark.parametrize(
    "sharding", ["ddp", *(pytest.param(n, marks=pytest.mark.slow) for n in ("fsdp2", "zero2", "zero3"))]
)
def test_two_ranks_that_are_killed_in_each_stage_end_as_unbroken_ones(keys, tmp_path, sharding):
    """GRPO's rate ruins the model, so the run goes back to the weights of its warm start."""
    config = keys(**colour_keys(tmp_path), sharding=sharding, warm_start_steps=24, save_steps=2, beta=0.1)
    config |= {"reward_funcs": ["correctness_reward_func", f"{TOYS}:checksum"], "learning_rate": 1.0, "max_steps": 3}
    config |= {"max_completion_length": 8, "load_best_model_at_end": True, "eval_steps": 2}
    log, run, unbroken = tmp_path / "log", tmp_path / "run", tmp_path / "unbroken"
    for moment in (("WarmStartTrainer", 5), ("GroupTrainer", 2)):
        processes.finished(train_until_killed, config, *moment, log=log, ranks=2, status=-signal.SIGKILL)
    for folder in (run, unbroken):
        processes.finished(processes.train, config | {"output_dir": folder}, log=log, ranks=2)
    assert_same_weights(run, unbroken)
    assert read_lines(run / "metrics.jsonl")[0]["kl"] < 1e-10
    for name in ("validation.jsonl", "warm_start/adapter_model.safetensors", "checkpoint-3/adapter_model.safetensors"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    untouched, taught, *_ = read_lines(run / "validation.jsonl")
    assert taught["strict_value"] > untouched["strict_value"]
    kept, warm = (load_file(run / name / "adapter_model.safetensors") for name in ("adapter", "warm_start"))
    assert torch.equal(flat(kept), flat(warm))


def test_two_ranks_train_an_agent_whose_attempts_make_unequal_calls(keys, tmp_path):
    config = keys(
        agent=f"{ROOT}/tests/agents/functions.py:chatty", reward_funcs=[], eval_fraction=0.03, sharding="fsdp2"
    )
    processes.finished(processes.train, config, log=tmp_path / "log", ranks=2)
    for row in read_lines(tmp_path / "run/metrics.jsonl"):
        assert 1 < row["agent/sequences"] < 2
        assert row["sampling/sampling_logp_difference/max"] < 1e-4 < row["grad_norm"]

"""Under Unsloth's GPU code, on a simulated GPU, a config learns what it learns on the transformers backend."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests import processes
from tests.recipes.keys import write_rows
from tests.tiny import ROOT, TWO_RANKS, make_tokenizer, read_lines, save_model, saved_weights, settings

TOYS = ROOT / "tests/toy_rewards.py"
# Four groups a step. In the first, the second rank has half as many with a signal; the second step has none.
OPERATIONS = ["add", "add", "divide", "multiply", *["divide"] * 4]
SMALL = {"num_generations": 2, "per_device_train_batch_size": 2}
CASES = {
    "dapo": {"loss_type": "dapo"},
    "dr_grpo": {"loss_type": "dr_grpo"},  # for which Unsloth's config would turn reward scaling off
    "kl": {"loss_type": "grpo", "beta": 0.5, "gradient_checkpointing": True} | SMALL,
}
SAMPLED = {"rollout_engine": "hf", "temperature": 0.8, "max_steps": 1, "max_completion_length": 4}


def launch(python, configs, folder):
    command = [*python, ROOT / "tests/stack/simulated_gpu.py", json.dumps(configs)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr


class Runs:
    """Each launch takes half a minute to import Unsloth, so one runs all the cases."""

    def __init__(self, folder):
        self.folder = folder
        model = save_model(folder / "model", num_hidden_layers=1)  # the interpreter takes long over each token
        make_tokenizer(chat_template="{{ bos_token }}{{ messages[-1].content }}").save_pretrained(model)
        rows = [{"question": "?" * (n + 1), "answer": n, "operation": name} for n, name in enumerate(OPERATIONS)]
        processes.finished(processes.train, settings(model, folder), log=folder / "log")
        self.start = saved_weights(folder / "run")
        self.keys = settings(
            model,
            folder,
            init_adapter=str(folder / "run"),
            train_data_path=write_rows(folder / "rows.jsonl", rows),
            reward_funcs=[f"{TOYS}:checksum_of_sums", f"{TOYS}:constant"],
            reward_weights=[1, 2],
            trl_options={"shuffle_dataset": False},
            gradient_accumulation_steps=4,
            optim="sgd",  # so the change in the weights is the sum of the gradients
            learning_rate=0.05,
            max_grad_norm=0,
            max_tokens_per_pass=40,  # several passes a step, of unequal size
        )
        self.cases = CASES | {"sampled": SAMPLED}
        for name, keys in self.cases.items():
            train = processes.train if name == "sampled" else processes.train_on_fixed_completions
            processes.finished(train, self.keys | keys | {"output_dir": folder / name}, log=folder / "log")
        self.log = self.launch([sys.executable], self.cases | {"padded": CASES["dapo"]}, "one", {})
        self.launch(TWO_RANKS, CASES, "two", {"gradient_accumulation_steps": 2})

    def launch(self, python, cases, ranks, batch):
        simulate = {
            name: {} if name == "sampled" else {"simulate": "fixed", "padded": name == "padded"} for name in cases
        }
        configs = [
            self.keys | cases[name] | batch | simulate[name] | {"output_dir": f"{name}-{ranks}"} for name in cases
        ]
        return launch(python, configs, self.folder)

    def change(self, run):
        weights = saved_weights(self.folder / run)
        return torch.cat([(weights[name] - value).flatten() for name, value in self.start.items()])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("run", [*(f"{name}-{ranks}" for name in CASES for ranks in ("one", "two")), "sampled-one"])
def test_it_learns_the_same_adapter(runs, run):
    expected = runs.change(run.partition("-")[0])
    assert (runs.change(run) - expected).norm() < 1e-3 * expected.norm()


def test_a_packed_update_has_the_padded_ones_gradient(runs):
    assert runs.log.count("plain, padded path") == 1
    assert (runs.change("dapo-one") - runs.change("padded-one")).norm() < 1e-3 * runs.change("padded-one").norm()


def test_the_cases_have_uneven_completions_and_need_filler_passes(runs):
    first, second = read_lines(runs.folder / "dapo-two/metrics.jsonl")
    assert first["completions/min_length"] < first["completions/max_length"] / 2
    assert (first["signal_rate"], second["signal_rate"]) == (0.75, 0)
    assert (first["skipped_ratio"], second["skipped_ratio"]) == (0, 1)  # the first rank's


@pytest.mark.parametrize("ranks", ["one", "two"])
def test_kl_is_measured_against_the_starting_adapter(runs, ranks):
    first, second = (row["kl"] for row in read_lines(runs.folder / f"kl-{ranks}/metrics.jsonl"))
    assert abs(first) < 1e-6 < second


def test_unsloth_replaces_trls_trainer_and_changes_none_of_our_settings(runs):
    seen = json.loads((runs.folder / "dr_grpo-one.json").read_text())
    assert seen["trls_trainer_is"] == "UnslothGRPOTrainer"
    assert seen["unknown_loader_arguments"] == ["use_safetensors"]  # which it hands on to transformers
    expected = {"beta": 0, "learning_rate": 0.05, "optim": "sgd", "loss_type": "dr_grpo", "scale_rewards": "group"}
    expected |= {"epsilon_high": 0.2, "mask_truncated_completions": False, "per_device_train_batch_size": 4}
    expected |= {"temperature": 1, "weight_decay": 0, "vllm_importance_sampling_correction": True}
    assert {key: seen["args"][key] for key in expected} == expected
    metrics, plain = (read_lines(runs.folder / run / "metrics.jsonl")[0] for run in ("dr_grpo-one", "dr_grpo"))
    assert metrics["entropy"] == pytest.approx(plain["entropy"], rel=0.05)  # which the alarm reads
    assert metrics["reward"] == pytest.approx(metrics["rewards/checksum_of_sums/mean"] + 0.2)

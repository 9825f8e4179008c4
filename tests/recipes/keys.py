"""A tiny run of each recipe."""

import json
from importlib import import_module
from pathlib import Path

from conf_train import load_config
from tests.tiny import ROOT, save_model, settings

CHECKSUM = [f"{ROOT / 'tests/toy_rewards.py'}:checksum"]
ROUNDS = {"reward_funcs": CHECKSUM, "num_generations": 4, "steps_per_round": 2}
VARIANTS = {
    "sft": {"recipe": "sft", "token_weights": {"many": 2, "=": 3}},
    "rejection": {"recipe": "rejection", **ROUNDS, "min_reward": 0.3},
    "dpo": {"recipe": "dpo", "nll_weight": 0.5, "label_smoothing": 0.1},
    "dpo from rollouts": {"recipe": "dpo", "pair_source": "rollouts", **ROUNDS},
    "ppo": {"recipe": "ppo", **ROUNDS, "num_generations": 1, "num_iterations": 2, "value_learning_rate": 0.01},
    "distill": {"recipe": "distill", "ce_weight": 0.3, "on_policy_share": 0.5, "distill_temperature": 2},
    "pretrain": {"recipe": "pretrain", "text_column": ["question", "answer"], "max_seq_length": 32},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def pairs(count=12, start=0):
    return [
        {"prompt": f"Add {n}.", "chosen": "It is " + "one " * (n % 4 + 1), "rejected": f"No {n}"}
        for n in range(start, start + count)
    ]


def recipe_keys(variant, model, folder, **overrides):
    keys = settings(model, folder, **overrides)
    del keys["reward_funcs"], keys["num_generations"]
    keys |= VARIANTS[variant]
    if variant == "dpo":
        keys["train_data_path"] = write_rows(folder / "pairs.jsonl", pairs())
    if variant == "distill":
        keys["teacher_model_name"] = save_model(folder / "teacher", "qwen3", vocab_size=400)
    return keys | overrides


def recipe_of(keys):
    config = load_config(**keys)
    return import_module(f"train_{config.recipe}").ModelTrainer(config)


def run(keys):
    recipe_of(keys).main()
    return Path(keys["output_dir"])

"""Store what a user of today's code would have: `python -m tests.released.store FOLDER`.

Run it at a release that changes a format, and add FOLDER to this one. FOLDER's path ends up in each run.json.
"""

import os
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import yaml

from conf_train import load_config
from tests.tiny import ROOT, read_lines, save_model, settings, write_lines

REWARD = """def checksum(completion_ids, api_key="", **kwargs):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""
ROUNDS = {"reward_funcs": ["reward.py:checksum"], "num_generations": 4}
OTHERS = {  # the runs whose checkpoints hold examples or rollouts of their own kind
    "ppo": {"recipe": "ppo", **ROUNDS, "steps_per_round": 2},
    "dpo": {"recipe": "dpo", "pair_source": "rollouts", **ROUNDS, "steps_per_round": 2},
    "stale": {**ROUNDS, "max_staleness": 1},
    "pretrain": {
        "recipe": "pretrain",
        "full_finetuning": False,
        "text_column": "answer",
        "max_seq_length": 16,
        "max_completion_length": 4,
    },
}


def rows():
    """Each prompt is a list of messages, and one is longer than 512 tokens."""
    found = read_lines(ROOT / "data/test.jsonl")[::20]
    found[0]["question"] *= 40
    return [{"prompt": [{"role": "user", "content": row.pop("question")}], **row} for row in found]


def tickets():
    """Rows with labels, and a column of sentences that no prompt shows."""
    things = {"sky": "blue", "grass": "green", "blood": "red"}
    return [
        {"question": f"{n} {thing}{'.' * (n % 2)}", "remark": f"The {thing} was seen on day {n}", "answer": colour}
        for n in range(20)
        for thing, colour in things.items()
    ]


def stop_in_the_first_rollout(metrics):
    if metrics["step"] == 2:  # before its checkpoint, so that the run goes on from the first
        raise KeyboardInterrupt


def store_pair(keys, finished, unfinished):
    configs = [load_config(**keys | {"output_dir": folder}) for folder in (finished, unfinished)]
    whole, stopped = map(import_module(f"train_{configs[0].recipe}").ModelTrainer, configs)
    whole.main()
    with suppress(KeyboardInterrupt):
        stopped.train(*stopped.load_model(), stopped.load_data(configs[1].train_data_path), stop_in_the_first_rollout)


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    save_model("model", hidden_size=16, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=True)
    Path("reward.py").write_text(REWARD)
    write_lines("rows.jsonl", rows())
    keys = settings("model", Path(), train_data_path="rows.jsonl", max_steps=4, eval_metric="reward.py:checksum")
    keys |= {"reward_funcs": ["reward.py:checksum", "xmlcount_reward_func"]}
    keys |= {"reward_options": {"checksum": {"api_key": "made-up-for-a-test"}}}
    del keys["system_prompt"]
    keys["ignore_checks"] += ["short_completions"]
    keys |= {"num_iterations": 2, "beta": 0.1, "eval_fraction": 0.2, "save_steps": 1, "save_total_limit": 1}
    Path("config.yaml").write_text(yaml.safe_dump(keys))

    store_pair({"path": "config.yaml"}, "finished", "unfinished")
    write_lines("tickets.jsonl", tickets())
    keys = {"model_name": "model", "train_data_path": "tickets.jsonl", "eval_fraction": 0.2, "lora_rank": 2}
    keys |= {"backend": "transformers", "dtype": "float32", "beta": 0.1, "max_steps": 9, "save_steps": 1}
    keys |= {"save_total_limit": 1, "num_generations": 4, "per_device_train_batch_size": 4}
    Path("auto.yaml").write_text(yaml.safe_dump(keys))
    store_pair({"path": "auto.yaml"}, "auto-finished", "auto-unfinished")
    shutil.rmtree("auto-finished/checkpoint-9")
    for name, more in OTHERS.items():
        plain = settings("model", Path(), train_data_path="rows.jsonl", max_steps=3, save_steps=1, save_total_limit=1)
        del plain["reward_funcs"], plain["num_generations"]
        store_pair(plain | more, f"{name}-finished", f"{name}-unfinished")
        for path in Path(f"{name}-finished").rglob("*"):  # only its weights are compared with
            if path.is_file() and path != Path(f"{name}-finished/adapter/adapter_model.safetensors"):
                path.unlink()
    for pattern in ("report.html", "adapter/README.md", ".lock"):  # nothing reads these
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""Record the gradients of a few steps on fixed completions.

As a script, it runs stock TRL, from whichever release is first on the path, and imports nothing of grpokit.
"""

import gc
import json
import random
import sys

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from tests.tiny import make_model, make_tokenizer

QUESTIONS = ["Add two and two.", "What is left of nine apples after four are eaten?", "Hi", "Share twelve cards."] * 2
DATASET = Dataset.from_list(
    [
        {"prompt": [{"role": "system", "content": "Count."}, {"role": "user", "content": f"{text} {n}"}], "n": n}
        for n, text in enumerate(QUESTIONS)
    ]
)


def fixed_completions(prompt_ids):
    """Of unequal length, some cut off, and the same on every call."""
    rng = random.Random(0)
    bodies = [[rng.randrange(130, 384) for _ in range(rng.randint(1, 12))] for _ in prompt_ids]
    return [ids if len(ids) > 9 else [*ids, 2] for ids in bodies]


def reward(completion_ids, n, **kwargs):
    """A quarter of the groups have no signal."""
    return [1.0 if index % 4 == 1 else sum(ids) % 7 / 7 for ids, index in zip(completion_ids, n, strict=True)]


def second_reward(completion_ids, n, **kwargs):
    """It abstains on some rows."""
    return [None if index % 3 == 0 else ids[0] / 10 for ids, index in zip(completion_ids, n, strict=True)]


def lora_model(architecture, dropout=0.0):
    targets = ["q_proj", "v_proj", "o_proj" if architecture == "mixtral" else "down_proj"]
    model = make_model(architecture)
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, lora_dropout=dropout, init_lora_weights=False))


class Recorder(TrainerCallback):
    def __init__(self):
        self.gradients, self.losses, self.logs = [], [], []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))

    def on_log(self, args, state, control, logs, **kwargs):
        self.losses += [logs["loss"]] if "loss" in logs else []
        self.logs += [dict(logs)] if "loss" in logs else []


def main(cases, folder):
    import trl

    gc.freeze()  # as in conftest.py

    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return fixed_completions(prompt_ids), None

    results = {"version": trl.__version__}
    for name, options in cases.items():
        recorder, model = Recorder(), lora_model(options.pop("architecture", "llama"))
        if in_16_bits := options.pop("bfloat16", False):  # as TRL loads such a model: its adapter stays float32
            for frozen in (each for each in model.parameters() if not each.requires_grad):
                frozen.data = frozen.data.bfloat16()
        args = trl.GRPOConfig(folder, use_cpu=True, bf16=in_16_bits, report_to=[], save_strategy="no", **options)
        rewards = [reward, second_reward] if args.reward_weights else [reward]
        Stock(model, rewards, args, DATASET, processing_class=make_tokenizer(), callbacks=[recorder]).train()
        results[name] = {"gradients": recorder.gradients, "losses": recorder.losses, "logs": recorder.logs}
    torch.save(results, f"{folder}/stock.pt")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])

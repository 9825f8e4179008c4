"""Run the recipe on the fixed completions of `stock_gradients`, and record its gradients."""

from copy import deepcopy
from dataclasses import dataclass

import torch

from conf_train import load_config
from grpokit.engines.interface import Completion, inference
from tests.tiny import make_tokenizer
from tests.training.stock_gradients import DATASET, Recorder, fixed_completions, lora_model, reward, second_reward
from train_grpo import ModelTrainer

COMMON = {
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 12,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "gradient_checkpointing": False,
    "seed": 3,
}


@dataclass
class FixedEngine:
    """With a `gap` for each length of completion, it reports log-probabilities that far below the model's."""

    model: object
    gap: object
    name = "fixed"

    def generate(self, prompts, sampling):
        pairs = zip(prompts, fixed_completions(prompts), strict=True)
        return [Completion(ids, self.gap and self.logprobs(prompt, ids, sampling)) for prompt, ids in pairs]

    def logprobs(self, prompt, ids, sampling):
        with inference(self.model):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / sampling.temperature
        return (logits.log_softmax(-1)[range(len(ids)), ids] - self.gap(len(ids))).tolist()


def no_gap(length):
    return 0


def run_ours(folder, options, gap=None, recipe_class=ModelTrainer, rewards=(reward,), **keys):
    options = COMMON | options
    recorder, model = Recorder(), lora_model(options.pop("architecture", "llama"), options.pop("lora_dropout", 0.0))
    rewards = [reward, second_reward] if "reward_weights" in options else rewards
    keys |= {"reward_funcs": ["first", "second"]} if "reward_weights" in options else {}
    keys = {"model_name": "-", "train_data_path": "-", "backend": "transformers", "dtype": "float32"} | keys
    recipe = recipe_class(load_config(output_dir=folder, trl_options=options, warmup_ratio=0, **keys))
    recipe.load_rewards = lambda: list(rewards)
    trainer = recipe.make_trainer(model, make_tokenizer(), DATASET)
    trainer.add_callback(recorder)
    trainer.sampler.engine = FixedEngine(model, gap)
    trainer.train()
    return recorder, trainer


def one_step(keys):
    """Return the model as it began, the groups of one step, its gradient, and the trainer."""
    recipe = ModelTrainer(load_config(**keys | {"max_steps": 1, "max_grad_norm": 0, "scale_rewards": "none"}))
    model, tokenizer = recipe.load_model()
    start, groups = deepcopy(model), []
    recipe.keep = lambda group: not groups.append(group)
    trainer = recipe.make_trainer(model, tokenizer, recipe.load_data(recipe.config.train_data_path))
    trainer.add_callback(recorder := Recorder())
    trainer.train()
    return start, groups, recorder.gradients[0], trainer


def assert_close(gradient, expected):
    assert (gradient - expected).norm() <= 1e-4 * expected.norm()

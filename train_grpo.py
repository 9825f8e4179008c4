"""Teach a language model to reason with GRPO.

    python train_grpo.py --config configs/demo.yaml [--key value ...]
    torchrun --nproc_per_node 2 train_grpo.py --config F

Each step samples a group of completions for each prompt and scores them with the functions in rewards/.
A completion's advantage is its reward less the mean of its group. The update makes completions with a
positive advantage likelier, and the others less likely. Only a LoRA adapter is trained.

The loss is TRL's. By default it differs from the original GRPO as DAPO does: there is no KL penalty,
and every token weighs the same, however long its completion is.
"""

from functools import cached_property
from typing import Any

import grpokit  # its names load on first use, so --help and config errors never wait for torch
from conf_train import Config, load_config


class ModelTrainer:
    """The recipe: load_model, load_data, train, save_model."""

    extract_xml_answer = grpokit.FromRewards()
    count_xml = grpokit.FromRewards()
    xmlcount_reward_func = grpokit.FromRewards()
    soft_format_reward_func = grpokit.FromRewards()
    strict_format_reward_func = grpokit.FromRewards()
    int_reward_func = grpokit.FromRewards()
    correctness_reward_func = grpokit.FromRewards()

    def __init__(self, config: Config) -> None:
        self.config = config.with_whole_groups(config.num_generations)
        self._checked: tuple[Any, Any, Any] | None = None

    @cached_property
    def plan(self) -> Any:
        """What `auto` means on this machine: the backend, the dtype and the rollout engine."""
        return grpokit.set_up(self.config)

    def load_model(self) -> tuple[Any, Any]:
        """The frozen base model with a trainable adapter, and its tokenizer."""
        plan = self.plan  # first: Unsloth must be imported before transformers
        return grpokit.load_model(self.config, plan)

    def load_data(self, path: Any) -> Any:
        """A data set with `prompt` (chat messages), `question`, `answer` and the file's other columns."""
        return grpokit.load_dataset(path, self.config)

    def load_rewards(self) -> list[Any]:
        """The reward functions. A completion's reward is their sum, weighted by `reward_weights`."""
        return grpokit.load_rewards(self.config.reward_funcs, self.config.reward_options, self.config)

    def trl_config(self) -> Any:
        """TRL's `GRPOConfig`. The library adds the optimiser, the schedule, sampling and `trl_options`."""
        config, plan = self.config, self.plan
        return grpokit.grpo_arguments(
            config,
            plan,
            # Advantages
            num_generations=config.num_generations,
            reward_weights=config.reward_weights,
            scale_rewards=config.scale_rewards,
            # Loss
            loss_type=config.loss_type,
            beta=config.beta,
            mask_truncated_completions=config.mask_truncated_completions,
            # Clipping, which matters once a rollout serves more than one update
            num_iterations=config.num_iterations,
            importance_sampling_level=config.importance_sampling_level,
            epsilon=config.epsilon,
            epsilon_high=config.epsilon_high,
            delta=config.delta,
        )

    def check(self, dataset: Any) -> tuple[Any, Any]:
        """Set the held-out problems aside, and find what would spoil the run. It needs no weights."""
        if self._checked is None or self._checked[0] is not dataset:
            train_set, held_out = grpokit.split_dataset(dataset, self.config)
            rewards = self.load_rewards()
            weights = self.trl_config().reward_weights  # TRL checks its options here
            grpokit.preflight(self.config, train_set, held_out, rewards, weights)
            self._checked = dataset, train_set, held_out
        return self._checked[1:]

    def train(self, model: Any, tokenizer: Any, dataset: Any, progress: Any = None) -> Any:
        """Train, or continue a run, and judge the result. `progress` is called with each logged step's metrics."""
        train_set, held_out = self.check(dataset)
        trainer = grpokit.GroupTrainer(  # TRL's GRPOTrainer, with faster rollouts and the same gradient
            self.config,
            self.plan,
            model=model,
            processing_class=tokenizer,
            reward_funcs=self.load_rewards(),
            args=self.trl_config(),
            train_dataset=train_set,
        )
        with grpokit.Run(self.config, self.plan, trainer, train_set, held_out, progress) as run:
            run.evaluate("before")
            run.train()
            run.evaluate("after")
        return model

    def save_model(self, model: Any, tokenizer: Any, path: Any) -> None:
        """Save a standard PEFT adapter, and the tokenizer."""
        grpokit.save_adapter(model, tokenizer, path)


def main(config: Config | None = None) -> None:
    with grpokit.exit_on_error():
        config = config or load_config()
        trainer = ModelTrainer(config)
        dataset = trainer.load_data(config.train_data_path)
        trainer.check(dataset)
        model, tokenizer = trainer.load_model()
        model = trainer.train(model, tokenizer, dataset)
        trainer.save_model(model, tokenizer, config.save_path)


if __name__ == "__main__":
    main()

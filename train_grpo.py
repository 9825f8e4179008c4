"""Teach a language model to reason with GRPO.

    python train_grpo.py --config configs/demo.yaml [--key value ...]
    torchrun --nproc_per_node 2 train_grpo.py --config F

Each step samples a group of completions for each prompt and scores them with the functions in rewards/.
A completion's advantage is its reward less the mean of its group. The update makes completions with a
positive advantage likelier, and the others less likely. Only a LoRA adapter is trained.

The loss is TRL's. By default it differs from the original GRPO as DAPO does: there is no KL penalty,
and every token weighs the same, however long its completion is.
"""

import grpokit  # its names load on first use, so --help and config errors never wait for torch
from conf_train import Config, load_config
from grpokit import Dataset, Model, Progress, Tokenizer, TrlConfig


class ModelTrainer(grpokit.Recipe):
    """The recipe: load_model, load_data, train, save_model."""

    name = "grpo"
    config: Config

    extract_xml_answer = grpokit.FromRewards()
    count_xml = grpokit.FromRewards()
    xmlcount_reward_func = grpokit.FromRewards()
    soft_format_reward_func = grpokit.FromRewards()
    strict_format_reward_func = grpokit.FromRewards()
    int_reward_func = grpokit.FromRewards()
    correctness_reward_func = grpokit.FromRewards()

    def trl_config(self) -> TrlConfig:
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

    def train(self, model: Model, tokenizer: Tokenizer, dataset: Dataset, progress: Progress | None = None) -> Model:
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
        self.run(trainer, train_set, held_out, progress)  # with a held-out score before and after
        return model


def main(config: Config | None = None) -> None:
    with grpokit.exit_on_error():
        config = config or load_config()
        trainer = ModelTrainer(config)
        dataset = trainer.load_data(config.train_data_path)
        trainer.check(dataset)  # before any weights load
        model, tokenizer = trainer.load_model()
        model = trainer.train(model, tokenizer, dataset)
        trainer.save_model(model, tokenizer, config.save_path)


if __name__ == "__main__":
    main()

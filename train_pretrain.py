"""Teach a model plain text, from a checkpoint or from random weights: pre-training.

    python train_pretrain.py --config configs/pretrain_demo.yaml [--key value ...]

The files are streamed, so they may be larger than memory. Documents are packed with no padding, and none sees
another. The loss is TRL's: the mean cross-entropy of a step's tokens. The held-out measure is perplexity.
"""

import grpokit
from conf_train import PretrainConfig
from grpokit import Dataset, Model, Progress, Tokenizer


class ModelTrainer(grpokit.Recipe):
    name = "pretrain"
    config: PretrainConfig

    def train(self, model: Model, tokenizer: Tokenizer, dataset: Dataset, progress: Progress | None = None) -> Model:
        train_set, held_out = self.check(dataset)
        trainer = grpokit.SupervisedTrainer(  # TRL's SFTTrainer, with packed passes
            self.config,
            self.plan,
            model=model,
            processing_class=tokenizer,
            args=self.trl_config(),
            train_dataset=train_set,
        )
        self.run(trainer, train_set, held_out, progress)
        return model


def main(config: PretrainConfig | None = None) -> None:
    with grpokit.exit_on_error():
        ModelTrainer(config or grpokit.read_command_line(PretrainConfig)).main()


if __name__ == "__main__":
    main()

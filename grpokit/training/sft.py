"""TRL's `SFTTrainer`, on conversations, on text, or on the completions that a recipe keeps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from grpokit.data.problems import Problem
from grpokit.forward.logprobs import pad
from grpokit.forward.micro_batches import padded
from grpokit.rollout.groups import Group
from grpokit.tokens.examples import Example, conversation_examples, token_weights
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.update import Minibatch
from grpokit.types import Model
from grpokit.upstream.workarounds import stock_trainer

SFTTrainer: Any = stock_trainer("sft_trainer", "SFTTrainer")


class SupervisedTrainer(RecipeTrainer, SFTTrainer):
    """The trainer of SFT. It takes a config and a plan, and then the arguments of TRL's `SFTTrainer`.

    `weigh` gives the weight of each character of a conversation. With `reward_funcs`, the data holds problems, and
    `choose` picks the completions to learn from each group.
    """

    def __init__(self, *args: Any, weigh: Callable[[str], list[float]] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weigh = weigh

    def from_rows(self, rows: list[Problem]) -> list[Example]:
        replies_only = self.run_config.assistant_only_loss
        return [example for row in rows for example in conversation_examples(self.sampler.codec, row, replies_only)]

    def from_groups(self, groups: list[Group]) -> list[Example]:
        return [example for taken in self.chosen(groups) for rollout in taken for example in rollout.examples()]

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        codec = self.sampler.codec
        batch = padded(examples, codec, self.args.device)
        run = self.stand_in(model, batch.pop("image_batch", None))

        def weighted(**inputs: object) -> object:
            output = run(**inputs)
            if self._weigh:
                weights = [
                    token_weights(codec.tokenizer, codec.known(example["input_ids"]), self._weigh)
                    for example in examples
                ]
                output["log_probs"] = output.log_probs * pad(weights, 0, self.args.device)[:, 1:]
            return output

        return self.compute_loss(weighted, batch) * weight

"""Run micro-batches of examples through a model, packed or padded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from grpokit.forward.logprobs import token_logprobs
from grpokit.forward.micro_batches import padded, plan_examples
from grpokit.models.plan import Plan
from grpokit.ranks import pad_to_longest_rank
from grpokit.runs.step_log import StepLog
from grpokit.signals import stop_together
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import Example, example_of, learnt_tokens, with_columns
from grpokit.tokens.token_ids import IGNORED
from grpokit.types import Model, TrlConfig


@dataclass(frozen=True)
class MicroBatchRunner:
    """The policy, and all that is needed to split examples into micro-batches and run them on this rank."""

    policy: Model  # without the wrapper of DDP or DeepSpeed
    accelerator: Any
    args: TrlConfig
    codec: PromptCodec
    plan: Plan
    is_packed: bool
    log: StepLog

    def split(self, examples: list[Example]) -> list[list[Example]]:
        """Split examples into micro-batches."""
        most_rows = None if self.is_packed else self.args.per_device_train_batch_size
        return plan_examples(examples, self.plan.token_budget, most_rows)

    def forward(self, model: Model, examples: list[Example], packed: bool | None = None, **options: Any) -> ModelOutput:
        """Return the outputs, such as `log_probs` and `entropy`, for the learnt tokens, one example after another."""
        multiple = getattr(self.args, "pad_to_multiple_of", None) or 1
        inputs = padded(examples, self.codec, self.args.device, multiple)
        is_learnt = inputs["labels"][:, 1:] != IGNORED
        with self.accelerator.autocast():
            output = token_logprobs(model, self.is_packed if packed is None else packed, **inputs, **options)
        for name, values in list(output.items()):
            output[name] = values[is_learnt] if values.ndim == 2 else values
        return output

    @torch.no_grad()
    def compute_columns(
        self, examples: list[Example], columns_of: Callable[[list[Example]], dict[str, Tensor]]
    ) -> list[Example]:
        """Return the examples with the columns that a function gives each micro-batch. Every rank calls this."""
        results = list(examples)
        numbered = [example | {"row": row} for row, example in enumerate(examples)]
        with self.log.timed("update"):
            for micro_batch in pad_to_longest_rank(self.split(numbered), []):
                stop_together()
                if not micro_batch:  # a rank with none left must still join the others' collective calls
                    columns_of([example_of([0], [0])])
                    continue
                lengths = list(map(learnt_tokens, micro_batch))
                for name, column in columns_of(micro_batch).items():
                    for example, values in zip(micro_batch, column.split(lengths), strict=True):
                        row = example["row"]
                        results[row] = with_columns(results[row], {name: values.tolist()})
        return results

"""Names for the libraries' types. Importing this loads none of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

State = dict[str, Any]  # what a checkpoint holds of a part of the trainer, as tensors and plain values
Metrics = dict[str, Any]  # the metrics of one logged step, by name
Progress = Callable[[Metrics], None]

if TYPE_CHECKING:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    Model: TypeAlias = transformers.PreTrainedModel | peft.PeftModel  # or one that DDP or DeepSpeed wraps
    ModelConfig: TypeAlias = transformers.PreTrainedConfig
    Tokenizer: TypeAlias = transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
    Dataset: TypeAlias = datasets.Dataset
    TrlConfig: TypeAlias = trl.GRPOConfig | trl.SFTConfig | trl.DPOConfig
else:
    Model = ModelConfig = Tokenizer = Dataset = TrlConfig = Any


class Context(Protocol):
    """The context in which an autograd function keeps values for its backward pass."""

    saved_tensors: tuple["torch.Tensor", ...]
    state: Any  # what it keeps beside tensors

    def save_for_backward(self, *tensors: "torch.Tensor | None") -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

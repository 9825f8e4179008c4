"""What a run needs of its trainer, which lies in a layer above."""

from typing import Any, Protocol

from transformers import TrainerCallback

from grpokit.data.problems import Problem
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.scorer import Scorer
from grpokit.types import Model, TrlConfig


class Trainer(Protocol):
    model: Model
    args: TrlConfig
    accelerator: Any
    sampler: Sampler
    scorer: Scorer
    token_budget: int | None
    train_rows: list[Problem]
    validation_rows: list[Problem]
    latest_samples: list[dict[str, Any]]
    latest_kept: list[dict[str, Any]]

    def add_callback(self, callback: TrainerCallback) -> None: ...

    def record(self, metrics: dict[str, float]) -> None: ...

    def settle(self) -> None: ...

    def train(self, resume_from_checkpoint: str | None = None) -> object: ...

"""The runs in memory, and what a client can do with one. Only the working thread changes them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from grpokit.console import warn
from grpokit.errors import InputError, first_line
from grpokit.service.adapter_state import OPTIMISER, AdamParams, Adapter, Moments, Tensors, adam_step, are_finite
from grpokit.service.flags import ServiceOptions
from grpokit.service.model import Datum, SharedModel
from grpokit.service.store import NotFoundError, Store

SILENT_SECONDS = 300  # a client with no heartbeat for this long has gone; the SDK sends one every 10 s
RESCUED = "when_freed"  # the checkpoint of a run that was freed with steps unsaved


@dataclass
class Scored:
    """The result of a forward pass: each datum's log-probabilities, and the summed loss."""

    logprobs: list[Tensor]
    loss: float


@dataclass
class TrainingRun:
    """One client's run in memory: its adapter, its optimiser's state and its accumulated gradient."""

    adapter: Adapter
    moments: Moments = field(default_factory=Moments)
    gradients: Tensors = field(default_factory=dict)  # summed since the last step
    loss: float = 0.0  # summed since the last step
    is_saved: bool = True
    used_at: float = field(default_factory=time.monotonic)  # the time of the last call
    heard_at: float = field(default_factory=time.monotonic)  # the time of the last call or heartbeat


class TrainingRuns:
    """The training runs that are in memory, by their ids."""

    def __init__(self, model: SharedModel, store: Store, options: ServiceOptions) -> None:
        self._model = model
        self._store = store
        self._options = options
        self.live: dict[str, TrainingRun] = {}

    def get(self, run_id: str) -> TrainingRun:
        """Return a run that is in memory, and note that it has been used."""
        run = self.live.get(run_id)
        if not run:
            saved = [
                checkpoint["tinker_path"]
                for checkpoint in self._store.checkpoints(run_id)
                if checkpoint["checkpoint_type"] == "training"
            ]
            if saved:
                fix = f"Go on with create_training_client_from_state_with_optimizer({saved[0]!r})"
            else:
                fix = "Start a new one"
            raise NotFoundError(
                f"The run {run_id} is no longer in memory: it was idle, or the server restarted. {fix}."
            )
        run.used_at = run.heard_at = time.monotonic()
        return run

    def of_session(self, session_id: str) -> dict[str, TrainingRun]:
        return {run_id: run for run_id, run in self.live.copy().items() if run_id.startswith(f"{session_id}:")}

    def check_room(self) -> None:
        limit = self._options.max_runs
        if len(self.live) >= limit:
            raise InputError(f"The server is at its limit of {limit} runs. Close a ServiceClient, or raise --max_runs.")

    def start(self, run_id: str, adapter: Adapter, moments: Moments, metadata: dict[str, object] | None) -> None:
        self.check_room()
        if self._store.has_run(run_id):
            raise InputError(f"The run {run_id} exists. Start a new one from a new ServiceClient.")
        texts = {key: str(value) for key, value in (metadata or {}).items()}
        self._store.add_run(run_id, {"base_model": self._model.name, "rank": adapter.rank, "user_metadata": texts})
        self.live[run_id] = TrainingRun(adapter, moments)

    def load(self, run_id: str, path: str, with_optimiser: bool, metadata: dict[str, object] | None) -> None:
        with self._store.lock:
            folder = self._store.find_for(path, self._model.name)
            if with_optimiser and not (folder / OPTIMISER).exists():
                raise InputError(f"{path} has weights for a sampler, and no optimiser. Name one from save_state.")
            adapter = Adapter.read(folder, self._model.device)
            moments = Moments.read(folder, self._model.device) if with_optimiser else Moments()
        self.start(run_id, adapter, moments, metadata)

    def score(
        self, run_id: str, data: list[Datum], loss: Callable[[Tensor, Mapping[str, Tensor]], Tensor], backward: bool
    ) -> Scored:
        run = self.get(run_id)
        logprobs, total, gradients = self._model.run(run.adapter, data, loss, backward)
        if backward:
            summed = {name: value + run.gradients.get(name, 0) for name, value in gradients.items()}
            if not are_finite(summed):
                raise InputError("The summed gradient is not finite, so nothing was added. Scale the loss down.")
            run.gradients = summed
            run.loss += total
        return Scored(logprobs, total)

    def step(self, run_id: str, params: AdamParams) -> dict[str, float]:
        """Step the optimiser. With no gradient, as after a failed call, momentum alone must not move the weights."""
        run = self.get(run_id)
        if not run.gradients:
            return {"grad_norm": 0.0, "step": run.moments.steps}
        adapter, moments, norm = adam_step(run.adapter, run.moments, run.gradients, params)
        metrics = {"grad_norm": norm, "step": moments.steps}
        record: dict[str, object] = {**metrics, "loss": run.loss, "learning_rate": params.learning_rate}
        self._store.log(run_id).append("metrics.jsonl", [record])
        run.adapter = adapter
        run.moments = moments
        run.gradients = {}
        run.loss = 0.0
        run.is_saved = False
        return metrics

    def save(self, run_id: str, kind: str, name: str, overwrite: bool = False, **facts: object) -> str:
        run = self.get(run_id)
        path = f"tinker://{run_id}/{kind}/{name}"

        def write(folder: Path) -> None:
            run.adapter.write(folder, self._model.name)
            if kind == "weights":
                run.moments.write(folder)

        self._store.save(path, write, overwrite, **facts)
        if kind == "weights":
            run.is_saved = True
        return path

    def idle(self) -> list[str]:
        """Return the ids of the runs that have had no call, or no heartbeat, for too long."""
        now = time.monotonic()
        return [
            run_id
            for run_id, run in self.live.items()
            if now - run.used_at > self._options.idle_seconds or now - run.heard_at > SILENT_SECONDS
        ]

    def free(self, run_id: str) -> None:
        """Free a run, after saving the steps that no checkpoint holds. If that fails, the run stays."""
        try:
            if run_id in self.live and not self.get(run_id).is_saved:
                self.save(run_id, "weights", RESCUED, overwrite=True)
            self.live.pop(run_id, None)
        except Exception as error:  # whatever it is, the other runs go on
            warn(f"The run {run_id} could not be saved ({first_line(error)}).")

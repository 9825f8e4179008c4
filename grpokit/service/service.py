"""The parts of the service, and the loop of the thread that does its work."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from grpokit.api.sampling_params import SamplingParams
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.errors import InputError
from grpokit.service.adapter_state import Adapter
from grpokit.service.flags import ServiceOptions
from grpokit.service.jobs import Jobs
from grpokit.service.model import Datum, SharedModel
from grpokit.service.samplers import FinishedRuns, OpenRun, Snapshots
from grpokit.service.sampling import Sampled, draw
from grpokit.service.store import NotFoundError, Store
from grpokit.service.training import TrainingRuns


class Service:
    """The state of `grpokit serve`: the shared model, the queue of calls, the training runs and the samplers."""

    def __init__(self, config: SharedConfig, options: ServiceOptions, folder: Path, open_run: OpenRun) -> None:
        self.options = options
        self.store = Store(folder)
        self.jobs = Jobs(options.max_queue, options.max_call_tokens)
        self.model = SharedModel(config)
        self._verbose = config.verbose
        self.runs = TrainingRuns(self.model, self.store, options)
        self.snapshots = Snapshots(self.model, self.store, options)
        self.finished = FinishedRuns([config.output_dir, *options.finished_runs], open_run, config.max_seq_length or 0)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model.name):
            raise NotFoundError(f"This server holds {self.model.name}, and no model {name!r:.80}. Name that one.")

    def check_tokens(self, tokens: list[int], place: str) -> None:
        limit = self.model.max_length
        if not 0 < len(tokens) <= limit:
            raise InputError(
                f"{place} has {len(tokens):,} tokens. Give it 1 to {limit:,}, or raise the server's max_seq_length."
            )
        if min(tokens) < 0 or max(tokens) >= self.model.vocabulary:
            raise InputError(
                f"{place} has a token outside 0 to {self.model.vocabulary - 1}. Use this model's tokenizer."
            )

    def logprobs(
        self, adapter: Adapter | None, sequences: list[list[int]], temperature: float = 1.0
    ) -> list[list[float]]:
        """Return the log-probability of each token, given those before it. The first has NaN."""
        data = [Datum(ids[:-1] or ids, {"target_tokens": torch.tensor(ids[1:] or ids)}) for ids in sequences]
        logprobs, _, _ = self.model.run(adapter, data, temperature=temperature)
        return [[torch.nan, *values.tolist()][: len(ids)] for values, ids in zip(logprobs, sequences, strict=True)]

    def sample(
        self,
        adapter: Adapter | None,
        params: SamplingParams,
        calls: list[tuple[list[int], int]],
        watch: Callable[[list[int]], None] | None = None,
    ) -> list[Sampled]:
        self.model.use(adapter)
        return draw(self.model.sampler, params, calls, watch)

    def free(self, run_id: str) -> None:
        self.runs.free(run_id)
        if run_id not in self.runs.live:
            self.jobs.forget(run_id)

    def work(self) -> None:
        """Run the queue's jobs until an interruption, and then save the steps that no checkpoint holds."""
        try:
            while True:
                started = time.monotonic()
                done = self.jobs.work()
                if done and self._verbose:
                    note(f"{len(done)} {done[0].kind}: {time.monotonic() - started:.2f} s")
                self.jobs.free_results(self.options.idle_seconds)
                # A waiting call may need something that has been idle during a long step.
                if not self.jobs.summary()["waiting"]:
                    self.snapshots.free()
                    self.finished.free(self.options.idle_seconds)
                    self.store.delete_expired()
                for run_id in self.runs.idle():
                    if not self.jobs.is_awaited(run_id):
                        self.free(run_id)
        finally:
            for run_id in list(self.runs.live):
                self.runs.free(run_id)

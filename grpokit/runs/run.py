"""A run in progress: it fills the run folder, and shows its progress."""

import os
import platform
import sys
import time
from dataclasses import asdict
from typing import Any, Self

import torch
from transformers import TrainerCallback

from grpokit.config.keys import SharedConfig
from grpokit.console import is_main_rank, note, world_size
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.data.tokens import fitting_rows
from grpokit.evaluation.scores import describe, evaluate
from grpokit.models.libraries import hushed
from grpokit.models.plan import Plan
from grpokit.models.source import prompt_limit
from grpokit.runs.folder import FORMAT_VERSION, RunFolder, fingerprint
from grpokit.runs.progress import ProgressView
from grpokit.runs.report import write_report
from grpokit.versions import installed_versions


def _hardware(plan: Plan) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(plan.torch_device) if plan.device == "cuda" else None
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {"gpu": gpu, "cpu": cpu, "threads": torch.get_num_threads(), "ranks": world_size()}


class _Recorder(TrainerCallback):
    """Writes the logs and moves the progress bar. It runs on the main rank only."""

    def __init__(self, folder: RunFolder, samples: list[dict[str, Any]]) -> None:
        self._folder = folder
        self._samples = samples
        self._step_times: list[float] = []
        self.view: ProgressView | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.view = ProgressView(state.global_step, state.max_steps)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.view
        self._folder.append("samples.jsonl", self._samples)
        self.view.advance(state.global_step, self._samples)
        self._samples.clear()
        self._step_times.append(time.perf_counter() - self._started)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        assert self.view
        if self._step_times and "loss" in logs:
            metrics = {"step": state.global_step, **logs, "step_time": sum(self._step_times) / len(self._step_times)}
            self._step_times.clear()
            self._folder.append("metrics.jsonl", [metrics])
            self.view.show(metrics)


class Run:
    """Use it around training. It starts the run in `output_dir`, or continues the unfinished one there."""

    def __init__(
        self, config: SharedConfig, plan: Plan, trainer: Any, train_dataset: Any, held_out: list[Problem]
    ) -> None:
        self._config, self._trainer = config, trainer
        self._folder = RunFolder(config.output_dir)
        self._recorder = _Recorder(self._folder, trainer.latest_samples)
        lengths = trainer.sampler.codec.lengths([problem["prompt"] for problem in held_out])
        self._held_out = [
            held_out[row] for row in fitting_rows(lengths, prompt_limit(config, trainer.model.config), "held-out")
        ]
        chosen = asdict(plan) | {"rollout_engine": trainer.sampler.engine.name, "token_budget": trainer.token_budget}
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "chosen": {key: value for key, value in chosen.items() if key != "notes"},
            "notes": plan.notes,
            "versions": installed_versions(),
            "hardware": _hardware(plan),
            "data_fingerprint": fingerprint([*to_problems(train_dataset), *held_out]),
            "save_path": os.path.abspath(config.save_path or ""),
        }

    def __enter__(self) -> Self:
        folder = self._folder
        continues = folder.claim(self._config, self._record["data_fingerprint"])
        self._step, self._checkpoint = folder.last_checkpoint() if continues else (0, None)
        self._trainer.accelerator.wait_for_everyone()  # all ranks have looked before one writes
        if is_main_rank():
            folder.path.mkdir(parents=True, exist_ok=True)
            if continues:
                note(f"Continuing the run in {folder.path} from step {self._step}.")
                folder.rewind(self._step)
            else:
                folder.clear()
            folder.write_config(self._config)
            folder.write("run.json", self._record)
            self._trainer.add_callback(self._recorder)
        return self

    def evaluate(self, when: str) -> None:
        """Score the model on the held-out problems, and write eval_before.json or eval_after.json."""
        if not self._held_out or (when == "before" and self._checkpoint):
            return
        note(f"Scoring {len(self._held_out):,} held-out problems {when} training...")
        with hushed(self._config.verbose):
            scores = evaluate(self._trainer.sampler, self._held_out, self._config.answer_format)
        if is_main_rank():
            self._folder.write(f"eval_{when}.json", scores)
            for shown in dict.fromkeys(["before", when]):
                if earlier := self._folder.read(f"eval_{shown}.json"):
                    stream = sys.stdout if when == "after" else sys.stderr  # the result, or progress
                    print(f"{shown.title()} training: {describe(earlier)}.", file=stream, flush=True)

    def train(self) -> None:
        """Train from the start, or from the newest checkpoint."""
        state = RunFolder(self._checkpoint).read("trainer_state.json") if self._checkpoint else None
        try:
            if state and self._step >= state["max_steps"]:  # it stopped during the last evaluation
                self._trainer._load_from_checkpoint(str(self._checkpoint))
            else:
                self._trainer.train(resume_from_checkpoint=self._checkpoint and str(self._checkpoint))
        finally:
            if self._recorder.view:
                self._recorder.view.close()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if is_main_rank():
            state = "finished" if kind is None else "interrupted" if kind is KeyboardInterrupt else "failed"
            self._folder.write("run.json", self._record | {"state": state})
            write_report(self._folder)

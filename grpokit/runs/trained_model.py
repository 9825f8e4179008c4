"""Load a model to use, not to train: a base model, an adapter, a checkpoint or a finished run."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import PartialState

from grpokit.config.earlier_runs import resolve_model
from grpokit.config.shared_config import C, SharedConfig
from grpokit.console import note
from grpokit.data.problems import Problem
from grpokit.evaluation.score_file import Scores
from grpokit.models.libraries import carry_out
from grpokit.models.plan import make_plan
from grpokit.runs.results import read_results
from grpokit.storage.folder import RunFolder
from grpokit.storage.saved_weights import WEIGHTS, find_weights

if TYPE_CHECKING:
    from grpokit.rollout.sampler import Sampler


def _is_folder_or_hub_name(name: str) -> bool:
    return Path(name).exists() or bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def with_weights(config: C, path: str | None, key: str) -> C:
    """Return a config that loads a folder's adapter on its base, or its whole model. `key` names it in errors."""
    if path is None:
        return config
    folder = find_weights(path, key)
    loaded: dict[str, object] = {"from_scratch": False, "model_options": {}, "use_adalora": False}
    if not (folder / WEIGHTS).is_file():
        return config.model_copy(update=loaded | {"model_name": str(folder), "init_adapter": None})
    base, run_adapter = resolve_model(path, key)
    # The run's own base is used, unless it has moved. In that case the config knows where it is.
    if run_adapter and base != config.model_name and _is_folder_or_hub_name(base):
        note(f"The base model is {base}, which that run was trained on.")
        loaded["model_name"] = base
    return config.model_copy(update=loaded | {"init_adapter": str(folder), "full_finetuning": False})


def outside_training(config: C) -> C:
    """Return a config for a short job, without vLLM and Unsloth, which take longer to start than they would save."""
    if config.use_vllm or config.rollout_engine == "vllm" or config.backend == "unsloth":
        note("Outside training, the model runs on transformers, without Unsloth or vLLM.")
    return _alone(config).model_copy(update={"backend": "transformers", "use_vllm": False})


def _alone(config: C) -> C:
    """Drop each demand that another machine might not meet, and any vLLM server, on which a run may be training."""
    keys: dict[str, object] = {"vllm_server_base_url": None, "sharding": "ddp", "optim": "adamw_torch"}
    if config.rollout_engine == "vllm":
        keys["rollout_engine"] = "auto"
    if config.backend == "unsloth":
        keys["backend"] = "auto"
    keys["use_vllm"] = False if config.use_vllm is False else None
    return config.model_copy(update=keys)


def load_sampler(config: SharedConfig, samples_much: bool = False) -> "Sampler":
    """Load a model to sample from. With `samples_much`, it uses vLLM wherever training would."""
    return load_sampler_for([], config, samples_much)[0]


def load_sampler_for(rows: list[Problem], config: C, samples_much: bool) -> tuple["Sampler", C]:
    """Do as `load_sampler` does, and also return the config with its unset limits on length raised for these rows."""
    uses_vllm = samples_much and make_plan(_alone(config), samples=True).rollout_engine == "vllm"
    config = _alone(config) if uses_vllm else outside_training(config)
    plan = carry_out(make_plan(config, samples=True), config)
    from grpokit.models.backends import load_model
    from grpokit.rollout.sampler import make_sampler
    from grpokit.tokens.lengths import with_room_for  # these come after Unsloth

    config = with_room_for(rows, config) if rows else config
    PartialState(cpu=plan.device == "cpu")
    model, tokenizer = load_model(config, plan)
    sampler = make_sampler(config, plan, model, tokenizer)
    if sampler.engine.name == "vllm":
        note(f"Sampling with vLLM, on backend {plan.backend}.")
    return sampler, config


def was_chosen_on(run: RunFolder, scores: Scores) -> bool:
    """Say whether a run of an earlier release picked its weights for their score on these same problems."""
    last = read_results(run).scores.get("after", {})
    questions = {result["question"] for result in last.get("problems", ())}
    if not last.get("chosen_on_these_problems"):
        return False
    return any(result["question"] in questions for result in scores["problems"])

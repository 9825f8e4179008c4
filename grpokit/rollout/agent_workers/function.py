"""The user's agent: what it is given, and when its faults stop the run."""

import inspect
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from grpokit.config.base_keys import BaseKeys
from grpokit.config.named_code import Function, find_code
from grpokit.config.sources_and_rewards import name_of
from grpokit.console import warn
from grpokit.data.images import as_openai_parts
from grpokit.data.mixing import ADDED
from grpokit.data.problems import Problem
from grpokit.errors import InputError, UserCodeError, suggest
from grpokit.rollout.agent_workers.pool import AgentPool
from grpokit.waiting import MAX_FAILED_BATCHES

if TYPE_CHECKING:  # this import loads torch, and finding a config's rewards must not do that
    from grpokit.rollout.groups import Rollout

ARGUMENTS = ("row", "base_url", "api_key", "model", "client")
# The ways in which an attempt can fail, and the cure for each.
FAULTS = {
    "error": "Mend the function. If a poor reply causes this, catch it and return a low reward",
    "hang": "Mend the function, or raise tool_timeout",
    "too_many_calls": "Raise max_turns, or have the function give up and return a low reward",
}


@dataclass
class Agent:
    """The user's agent function, with its pool of workers and a record of its faults."""

    function: Function
    pool: AgentPool
    model: str  # the name under which `grpokit serve` lists the finished run
    # The batches in a row that failed whole. It starts at the limit, so an agent that has never worked stops at once.
    _failed_batches: int = MAX_FAILED_BATCHES
    _told: frozenset[str] = frozenset()  # the kinds of fault that a warning has shown
    _asked: set[int] = field(default_factory=set)  # a hash of each problem about which it has asked the model

    def arguments(self, problem: Problem, base_url: str, api_key: str) -> dict[str, object]:
        """Return what the function is offered for one attempt."""
        row = {name: value for name, value in problem.items() if name != ADDED}
        if not isinstance(row["prompt"], str):
            row["prompt"] = list(map(as_openai_parts, row["prompt"]))
        return {"row": row, "base_url": base_url, "api_key": api_key, "model": self.model}

    def describe(self, rollout: "Rollout") -> str:
        return f"{FAULTS[str(rollout.fault)]}. It ended with: “\n{rollout.trace}\n”"

    def _refuse_cache(self, problems: list[Problem], rollouts: list["Rollout"]) -> None:
        """Stop if most attempts at problems that the model has been asked about before no longer ask it."""
        attempts = [(hash(str(problem)), rollout) for problem, rollout in zip(problems, rollouts, strict=True)]
        self._asked |= {key for key, rollout in attempts if rollout.length}
        silent = [not rollout.length for key, rollout in attempts if key in self._asked and not rollout.fault]
        if sum(silent) > max(1, len(silent) / 2):
            raise UserCodeError(
                f"agent: {sum(silent)} of {len(silent)} attempts of {name_of(self.function)} ended with no call to the "
                "model, on problems for which it had made calls. So it answers from a cache, and its scores say "
                "nothing of the model. Turn that off, as dspy.LM(..., cache=False) does."
            )

    def review(self, problems: list[Problem], rollouts: list["Rollout"]) -> None:
        """Warn of each new kind of fault in a batch. Stop the run if the agent always fails, or uses a cache."""
        self._refuse_cache(problems, rollouts)
        failed = [rollout for rollout in rollouts if rollout.fault]
        name = name_of(self.function)
        self._failed_batches = self._failed_batches + 1 if len(failed) == len(rollouts) else 0
        if self._failed_batches >= MAX_FAILED_BATCHES:
            raise UserCodeError(f"agent: all {len(failed)} attempts of {name} failed. {self.describe(failed[0])}")
        for rollout in failed:
            if rollout.fault not in self._told:
                self._told |= {str(rollout.fault)}
                fate = "before any reply, twice, and is left out" if rollout.never_began else "and counts as the worst"
                warn(f"agent: an attempt of {name} failed {fate}. {self.describe(rollout)}")
            rollout.trace = ""  # it may hold a secret, and a checkpoint may hold the rollout


def load_agent(config: BaseKeys) -> Agent | None:
    spec = config.agent
    if not spec:
        return None
    for package in ("fastapi", "uvicorn", "llguidance", "openai"):
        if not find_spec(package):
            raise InputError(f"agent needs the package {package}. Run pip install '.[agent]'.")
    function = find_code(config, "agent", spec)
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and name not in ARGUMENTS:
            raise InputError(
                f"agent: {name_of(function)} needs the argument {name}.{suggest(name, ARGUMENTS)} "
                f"It can get {', '.join(ARGUMENTS)}, and the problem's columns are in row."
            )
    return Agent(function, AgentPool(spec), Path(getattr(config, "output_dir", "")).resolve().name)

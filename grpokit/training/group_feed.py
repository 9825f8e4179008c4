"""The feed of scored groups, which every recipe that samples draws on.

It chooses problems, collects and scores their rollouts, and logs them. It knows nothing of a recipe's loss.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from accelerate.utils import gather_object

from grpokit.data.images import require_images
from grpokit.data.problems import Problem
from grpokit.models.libraries import captured_output
from grpokit.rollout.actor import close_environments
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.scoring.abstentions import ranked_last
from grpokit.scoring.loading import load_metric, place_among
from grpokit.scoring.scorer import Job, graded
from grpokit.scoring.working import is_working_asked, shows_working
from grpokit.training.ahead import Ahead
from grpokit.training.metrics import agent_metrics, answer_metrics, episode_metrics, logged_samples, rollout_metrics
from grpokit.training.selection import Selector
from grpokit.types import State

if TYPE_CHECKING:
    from grpokit.training.base import RecipeTrainer


class GroupFeed:
    """Every rank calls each method, does its part of the work, and gets all the groups."""

    def __init__(self, trainer: "RecipeTrainer", selector: Selector, group_size: int, stride: int = 1) -> None:
        """`stride` is the number of batches that a round lasts."""
        self.trainer, self.selector, self.group_size, self.stride = trainer, selector, group_size, stride
        self._config = config = trainer.run_config
        self._metric = place_among(trainer.scorer.rewards, load_metric(config))
        is_graded = any("gold" in (reward.needs or ()) for reward in trainer.scorer.rewards)
        self._pays_for_answers = is_graded and not config.has_episodes  # a call is working too
        self.ahead = Ahead(self) if config.max_staleness else None

    def sample(self, problems: list[Problem]) -> list[Group]:
        with self.trainer.timed("rollout"), captured_output(self._config.verbose):
            return collect(self.trainer.sampler, problems, self.group_size)

    def scored(self, job: Job) -> list[Group]:
        """Gather the rewards of a round from all ranks, close its environments, and grade its answers."""
        groups = self.trainer.scorer.finish(job, lambda name, value: self.trainer.record({name: value}))
        close_environments()
        return [self._with_working_first(group) for group in graded(groups, self._config)]

    def _with_working_first(self, group: Group) -> Group:
        is_required = self._config.require_working
        if is_required is None:
            is_required = self._pays_for_answers and is_working_asked(group.problem, self.trainer.codec.thinks)
        if not is_required:
            return group
        are_bare = [not shows_working(rollout.text, self._config.answer_format) for rollout in group.rollouts]
        self.trainer.record({"working_rate": 1 - fmean(are_bare)})
        return ranked_last(group, are_bare, self.trainer.scorer.weights)

    def groups_for(self, problems: list[Problem]) -> list[Group]:
        groups = self.sample(problems)
        with self.trainer.timed("reward"):
            return self.scored(self.trainer.scorer.work_on(groups, self.trainer.state))

    def problems(self, places: list[int]) -> list[Problem]:
        return [self.selector.rows[place] for place in places]

    def take(self, number: int, keep: Callable[[Group], bool] = lambda _: True) -> tuple[list[Group], list[bool]]:
        """Return a round's groups, and whether each is kept. Dynamic sampling adds groups until as many are."""
        keys, size, ranks = self._config, self.selector.size, self.trainer.args.world_size
        unit = ranks // math.gcd(ranks, self.group_size)  # of groups, for equal parts

        def verdicts(groups: list[Group]) -> list[bool]:
            return gather_object([[bool(keep(group)) for group in groups]])[0]  # the first rank decides

        if self.ahead:
            groups = self.ahead.take(number)
        else:
            groups = self.groups_for(self.problems(self.selector.planned(number, self.stride)))
        kept = verdicts(groups)
        for _ in range(keys.dynamic_sampling * keys.dynamic_sampling_rounds):
            if (missing := size - sum(kept)) > 0:
                groups += (more := self.groups_for(self.problems(self.selector.draw(math.ceil(missing / unit) * unit))))
                kept += verdicts(more)
        for group in groups:
            self.selector.record(group.problem, group.has_signal)
        if self.ahead:
            self.ahead.go_on()
        return groups, [is_kept and sum(kept[:place]) < size for place, is_kept in enumerate(kept)]

    def log(self, groups: list[Group], used: list[Group], advantages: Sequence[Sequence[float | None]] = ()) -> None:
        """Log a round. TRL's metrics describe the groups that are `used`, and ours describe all."""
        trainer, names = self.trainer, self.trainer.scorer.names
        metrics = rollout_metrics(rollouts_of(used), names) | answer_metrics(groups, self._config)
        if self._metric is not None:  # for the alarms
            metrics["metric"] = rollout_metrics(rollouts_of(groups), names)[f"rewards/{names[self._metric]}/mean"]
        if self._config.has_episodes:
            toolbox = trainer.sampler.codec.toolbox
            metrics |= episode_metrics(groups, toolbox.names if toolbox else [], self._config)
        if trainer.sampler.agent:
            metrics |= agent_metrics(rollouts_of(groups))
        trainer.record({name: value for name, value in metrics.items() if not math.isnan(value)})
        require_images(group.problem["prompt"] for group in groups)  # scoring may have taken long
        first, step = len(trainer.latest_samples) // self.group_size, trainer.state.global_step + 1
        trainer.latest_samples += logged_samples(groups, names, step, first, advantages)

    def state(self) -> State:
        return {"streaks": dict(self.selector.streaks), "ahead": self.ahead.state() if self.ahead else None}

    def set_state(self, state: State) -> None:
        self.selector.streaks = state.get("streaks", {})
        if self.ahead:
            self.ahead.set_state(state.get("ahead"))

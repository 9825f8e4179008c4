"""The feed of scored groups, which every recipe that samples draws on.

It chooses problems, has their rollouts collected and scored, and logs them. It knows nothing of a recipe's loss.
"""

import math
from collections.abc import Callable, Sequence

from accelerate.utils import gather_object
from transformers import TrainerState

from grpokit.data.images import require_images
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.scoring.loading import index_among, load_metric
from grpokit.training.collector import GroupCollector
from grpokit.training.metrics import agent_metrics, answer_metrics, episode_metrics, logged_samples, rollout_metrics
from grpokit.training.prefetch import RolloutPrefetcher
from grpokit.training.selection import Selector
from grpokit.types import State, TrlConfig


class GroupFeed:
    """The source of each round's scored groups. Every rank calls each method, and gets all the groups."""

    def __init__(self, collector: GroupCollector, selector: Selector, args: TrlConfig, stride: int = 1) -> None:
        """`stride` is the number of batches that a round lasts."""
        self.collector, self.selector, self.stride = collector, selector, stride
        self.config, self._ranks = collector.config, args.world_size
        self._metric_index = index_among(collector.scorer.rewards, load_metric(self.config))
        self.prefetcher = RolloutPrefetcher(collector, selector, args, stride) if self.config.max_staleness else None

    def take(
        self, number: int, progress: TrainerState, keep: Callable[[Group], bool] = lambda _: True
    ) -> tuple[list[Group], list[bool]]:
        """Return a round's groups, and whether each is kept. Dynamic sampling adds groups until enough are kept."""
        config, selector = self.config, self.selector

        def scored_groups(indices: list[int]) -> list[Group]:
            return self.collector.scored_groups([selector.rows[index] for index in indices], progress)

        def verdicts(groups: list[Group]) -> list[bool]:
            return gather_object([[bool(keep(group)) for group in groups]])[0]  # the first rank decides

        if self.prefetcher:
            groups = self.prefetcher.take(number, progress)
        else:
            groups = scored_groups(selector.planned(number, self.stride))
        kept = verdicts(groups)

        # Groups are added in multiples of this number, so that every rank gets as many rollouts.
        unit = self._ranks // math.gcd(self._ranks, self.collector.group_size)
        extra_rounds = config.dynamic_sampling_rounds if config.dynamic_sampling else 0
        for _ in range(extra_rounds):
            missing = selector.size - sum(kept)
            if missing > 0:
                more = scored_groups(selector.draw(math.ceil(missing / unit) * unit))
                groups += more
                kept += verdicts(more)

        for group in groups:
            selector.record(group.problem, group.has_signal)
        if self.prefetcher:
            self.prefetcher.start(progress)
        # Only the first groups that fill the round stay kept.
        return groups, [is_kept and sum(kept[:index]) < selector.size for index, is_kept in enumerate(kept)]

    def log(
        self, groups: list[Group], used: list[Group], step: int, advantages: Sequence[Sequence[float | None]] = ()
    ) -> None:
        """Log a step's round. TRL's metrics describe the groups that are `used`, and ours describe all."""
        log, sampler = self.collector.log, self.collector.sampler
        names = self.collector.scorer.names
        metrics = rollout_metrics(rollouts_of(used), names) | answer_metrics(groups, self.config)
        if self._metric_index is not None:  # for the alarms
            of_all_groups = rollout_metrics(rollouts_of(groups), names)
            metrics["metric"] = of_all_groups[f"rewards/{names[self._metric_index]}/mean"]
        if self.config.has_episodes:
            toolbox = sampler.codec.toolbox
            metrics |= episode_metrics(groups, toolbox.names if toolbox else [], self.config)
        if sampler.agent:
            metrics |= agent_metrics(rollouts_of(groups))
        log.record({name: value for name, value in metrics.items() if not math.isnan(value)})
        require_images(group.problem["prompt"] for group in groups)  # scoring may have taken long
        first_group = len(log.samples) // self.collector.group_size
        log.samples += logged_samples(groups, names, step + 1, first_group, advantages)

    def state(self) -> State:
        return {"streaks": dict(self.selector.streaks), "ahead": self.prefetcher.state() if self.prefetcher else None}

    def set_state(self, state: State) -> None:
        self.selector.streaks = state.get("streaks", {})
        if self.prefetcher:
            self.prefetcher.set_state(state.get("ahead"))

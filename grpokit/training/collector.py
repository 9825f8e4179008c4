"""Turn problems into scored groups: sample their rollouts, call the rewards, and grade the answers."""

from statistics import fmean

from transformers import TrainerState

from grpokit.config.shared_config import SharedConfig
from grpokit.data.problems import Problem
from grpokit.models.libraries import captured_output
from grpokit.rollout.environment_worker import close_environments
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group
from grpokit.rollout.sampler import Sampler
from grpokit.runs.step_log import StepLog
from grpokit.scoring.abstentions import ranked_last
from grpokit.scoring.scorer import Job, Scorer, grade_groups
from grpokit.scoring.working import is_working_asked, shows_working


class GroupCollector:
    """A sampler and a scorer that together make scored groups. Every rank calls each method, and gets all groups."""

    def __init__(self, config: SharedConfig, sampler: Sampler, scorer: Scorer, group_size: int, log: StepLog) -> None:
        self.config, self.sampler, self.scorer = config, sampler, scorer
        self.group_size, self.log = group_size, log
        is_graded = any("gold" in (reward.needs or ()) for reward in scorer.rewards)
        self._pays_for_answers = is_graded and not config.has_episodes  # a tool call counts as working too

    def scored_groups(self, problems: list[Problem], progress: TrainerState) -> list[Group]:
        """Return a scored group for each problem."""
        groups = self.sample(problems)
        with self.log.timed("reward"):
            return self.finish_scoring(self.scorer.work_on(groups, progress))

    def sample(self, problems: list[Problem]) -> list[Group]:
        with self.log.timed("rollout"), captured_output(self.config.verbose):
            return collect(self.sampler, problems, self.group_size)

    def finish_scoring(self, job: Job) -> list[Group]:
        """Gather the rewards of a round from all ranks, close its environments, and grade its answers."""
        groups = self.scorer.finish(job, lambda name, value: self.log.record({name: value}))
        close_environments()
        return [self._with_working_first(group) for group in grade_groups(groups, self.config)]

    def _with_working_first(self, group: Group) -> Group:
        """Rank the replies that show no working below the others, where working is required."""
        is_required = self.config.require_working
        if is_required is None:
            is_required = self._pays_for_answers and is_working_asked(group.problem, self.sampler.codec.thinks)
        if not is_required:
            return group
        lack_working = [not shows_working(rollout.text, self.config.answer_format) for rollout in group.rollouts]
        self.log.record({"working_rate": 1 - fmean(lack_working)})
        return ranked_last(group, lack_working, self.scorer.weights)

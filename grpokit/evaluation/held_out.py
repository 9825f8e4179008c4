"""Score held-out rows by the measure that suits them: accuracy, a reward, a reward model, or likelihood."""

from collections.abc import Iterable
from operator import itemgetter
from statistics import fmean
from typing import Literal

from accelerate import PartialState
from transformers import set_seed

from grpokit.config.key_groups import DataKeys, ScoringKeys
from grpokit.config.named_code import is_needed
from grpokit.config.shared_config import SharedConfig
from grpokit.data.images import with_thumbnails
from grpokit.data.mixing import source_weights
from grpokit.data.problems import Problem, has_gold
from grpokit.data.retain import retain_rows
from grpokit.errors import InputError, UserCodeError, suggest
from grpokit.evaluation.accuracy import answer_results, summarise_answers
from grpokit.evaluation.estimates import mean_interval, share_interval
from grpokit.evaluation.greedy import greedy_groups
from grpokit.evaluation.likelihood import likelihood_results, summarise_mean
from grpokit.evaluation.metric import constant_results, metric_results, summarise_metric
from grpokit.evaluation.ordinary_prompts import ordinary_replies
from grpokit.evaluation.problem_results import Result, described, per_problem
from grpokit.evaluation.retention import is_answered
from grpokit.evaluation.score_file import Scores
from grpokit.rollout.environment_worker import close_environments
from grpokit.rollout.groups import rollouts_of
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.loading import environment_reward, load_metric, load_rewards
from grpokit.scoring.reward_model import reward_model
from grpokit.scoring.scorer import Scorer
from grpokit.storage.migrations import SCORES_VERSION
from grpokit.tokens.lengths import fitting

MAX_LOST_SHARE = 0.2  # if an agent loses a larger share of its episodes to its own faults, there is no score
ORDINARY_TOKENS = {False: 48, True: 256}  # of a reply, by whether the model thinks


def choose_measure(rows: list[Problem], config: ScoringKeys) -> Literal["accuracy", "score", "reward", "likelihood"]:
    """Choose what the verdict is about. Refuse rows that have no measure, and keys that it would not honour."""
    measure = _measure(rows, config)
    has_answers = all(map(has_gold, rows))
    if source_weights(config.eval_data_path) and measure != "score":
        raise InputError(
            "eval_data_path has weights, which only a mean of eval_metric can take. Set that, or remove them."
        )
    if measure == "score" and not has_answers and config.eval_samples:
        raise InputError("eval_samples describes accuracy, and not every row has a gold answer. Remove it.")
    return measure


def _measure(rows: list[Problem], config: DataKeys) -> Literal["accuracy", "score", "reward", "likelihood"]:
    if config.data_kind in ("pairs", "text"):
        return "likelihood"
    if config.eval_metric or config.data_kind == "problems":
        # To a reward of the user's own, a list may be one answer in parts, and not several accepted ones.
        has_parts = not is_needed(config, "gold") and any(isinstance(row.get("answer"), list) for row in rows)
        is_scored = config.eval_metric or config.agent or has_parts
        return "accuracy" if not is_scored and all(map(has_gold, rows)) else "score"
    can_answer = config.eval_measure != "perplexity" and not (config.vision and config.data_kind == "conversations")
    if can_answer and all(row.get("answer") for row in rows):
        return "accuracy"
    if config.reward_model_name:
        return "reward"
    for row in rows:
        if not row.get("completion"):
            raise InputError(
                f"A held-out row has nothing to be scored against: {row['question'][:80]!r}. "
                "Give it an answer or a reply."
            )
    return "likelihood"


def usable_rows(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> list[Problem]:
    """Leave out the rows that are too long, with a warning, and check `eval_columns`."""
    known = {key for row in rows for key in row} - {"prompt"}
    missing = set(config.eval_columns or ()) - known
    if rows and missing:
        name = next(iter(missing))
        hint = suggest(name, known) or f" Choose among {', '.join(sorted(known))}."
        raise InputError(f"eval_columns: the held-out problems have no column {name}.{hint}")
    whole = choose_measure(rows, config) == "likelihood"
    return fitting(sampler.codec, rows, config, sampler.model.config, "held-out", whole)


def _named_scorer(config: SharedConfig) -> Scorer:
    rewards = load_rewards(config.reward_funcs, config.reward_options, config) + environment_reward(config)
    return Scorer(rewards, config.reward_weights)


def _add(results: list[Result], more: Iterable[Result]) -> None:
    for result, found in zip(results, more, strict=True):
        result |= found


def _reply_scores(
    sampler: Sampler, rows: list[Problem], config: SharedConfig, trained: Scorer | None, tries_constant: bool
) -> tuple[list[Result], list[Scores]]:
    """Have the model answer each problem greedily. Return the results, and each summary of them, the main one last."""
    measure = choose_measure(rows, config)
    metric = load_metric(config)
    model = sampler.model
    trained = trained or (_named_scorer(config) if measure == "score" else Scorer([]))
    set_seed(config.seed + PartialState().process_index)
    greedy = greedy_groups(sampler, rows)
    rollouts = rollouts_of(greedy)
    lost = sum(rollout.never_began for rollout in rollouts)
    if lost > MAX_LOST_SHARE * len(rollouts):
        raise UserCodeError(
            f"agent: {lost} of {len(rollouts)} attempts failed before the model had said anything, so there is no "
            "score. Mend what the agent depends on, and run the same command to score again."
        )
    prompts = [] if sampler.agent else [rollout.prompt for rollout in rollouts]
    results = described(rows, config, prompts)
    for result, rollout in zip(results, rollouts, strict=True):
        result["completion"] = with_thumbnails(rollout.completion)
        result["length"] = rollout.length
        result["cut_off"] = rollout.cut_off
    cut_off = per_problem(results, itemgetter("cut_off"))
    lengths = per_problem(results, itemgetter("length"))
    intervals = {"cut_off_rate": share_interval(cut_off), "mean_length": mean_interval(lengths)}
    summaries: list[Scores] = [{"cut_off_rate": fmean(cut_off), "mean_length": fmean(lengths), "intervals": intervals}]
    if measure == "reward":
        scorer = Scorer([reward_model(config, model.device, model.get_input_embeddings().weight.dtype)])
        _add(results, metric_results(greedy, None, scorer))
        return results, [summarise_mean(results, "reward")]
    values = metric_results(greedy, metric, trained) if measure == "score" else []
    if all(map(has_gold, rows)):
        _add(results, answer_results(sampler, greedy, config))
        summaries.append(summarise_answers(results, config.eval_samples, config.eval_columns))
    if values:
        _add(results, values)
        constant = constant_results(greedy, metric, trained) if tries_constant else None
        if constant:
            reply, constant_values = constant
            _add(results, constant_values)
            summaries.append({"constant_reply": reply, "intervals": {}})
        name = metric.__name__ if metric else "total reward"
        summaries.append(summarise_metric(results, name, config.eval_columns))
    return results, summaries


def ordinary_results(sampler: Sampler, config: SharedConfig) -> list[Result]:
    """Ask the prompts that show what a model has lost. A model of plain text has none, unless the config names some."""
    if config.data_kind == "text" and not config.retain_data_path:
        return []
    results = []
    rows = retain_rows(config)[1]
    for group in ordinary_replies(sampler, rows, ORDINARY_TOKENS[sampler.codec.thinks], config):
        row = group.problem
        reply = group.rollouts[0].text
        result: Result = {"question": row["question"], "completion": reply}
        if "words" in row:
            result["answered"] = is_answered(reply, row["words"], config.answer_format)
        results.append(result)
    return results


def score_rows(
    sampler: Sampler,
    rows: list[Problem],
    config: SharedConfig,
    trained: Scorer | None = None,
    tries_constant: bool = True,
) -> Scores:
    """Return the contents of an evaluation file. Every rank calls this.

    `trained` has the rewards that the run learns from. Without it, they are those that the config names.
    With `tries_constant`, a metric also scores the model's commonest reply on every row.
    """
    if choose_measure(rows, config) == "likelihood":
        results = described(rows, config)
        _add(results, likelihood_results(sampler, rows, config))
        summaries = [summarise_mean(results, "margin" if config.data_kind == "pairs" else "perplexity")]
    else:
        try:
            results, summaries = _reply_scores(sampler, rows, config, trained, tries_constant)
        finally:
            close_environments()
    intervals = {name: ends for summary in reversed(summaries) for name, ends in summary["intervals"].items()}
    scores = {name: value for summary in summaries for name, value in summary.items()}
    return {"format_version": SCORES_VERSION, "n": len(rows), **scores, "intervals": intervals, "problems": results}

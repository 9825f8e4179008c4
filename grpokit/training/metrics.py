"""Describe rollouts and passes for the logs, under TRL's names wherever it has one."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import compress
from statistics import fmean, stdev

import torch
from torch import Tensor

from grpokit.config.key_groups import DataKeys
from grpokit.data.images import EMBEDDED, thumbnail, with_thumbnails
from grpokit.data.mixing import SOURCE
from grpokit.data.problems import has_gold
from grpokit.data.prompts import Messages
from grpokit.data.turns import images_of
from grpokit.rollout.agent_workers.function import FAULTS
from grpokit.rollout.groups import Group, Rollout, rollouts_of
from grpokit.runs.alarms import SAMPLER_GAP
from grpokit.tokens.chat_template import PromptCodec
from grpokit.training.loss_inputs import Rows
from grpokit.types import State, TrlConfig


def answer_metrics(groups: list[Group], config: DataKeys) -> dict[str, float]:
    """Return the metrics of answers, over the problems that have a gold one. A run that is about a score has none."""
    is_scored = config.eval_metric or config.agent
    groups = [group for group in groups if has_gold(group.problem) and not is_scored]
    if not (rollouts := rollouts_of(groups)):
        return {}
    return {
        "accuracy": fmean(rollout.correct for rollout in rollouts),
        "lenient_accuracy": fmean(rollout.lenient_correct for rollout in rollouts),
        "format_rate": fmean(rollout.formatted for rollout in rollouts),
        "all_wrong_signal_rate": fmean(g.has_signal and not any(r.correct for r in g.rollouts) for g in groups),
    }


def episode_metrics(groups: list[Group], tools: list[str], config: DataKeys) -> dict[str, float]:
    """Return the metrics of turns and calls, each as a mean over the episodes."""

    def is_void(group: Group, rollout: Rollout) -> bool:
        """Say whether a rollout's last turn holds neither a call nor an answer."""
        needs_mark = has_gold(group.problem) and not (config.eval_metric or config.own_judge)
        has_answer = config.answer_format.answers(rollout.text) if needs_mark else rollout.text.strip()
        last = (rollout.messages or [{}])[-1]
        return not (has_answer or last.get("role") == "tool" or last.get("tool_calls"))

    rollouts = rollouts_of(groups)
    calls = Counter(call for rollout in rollouts for call in rollout.calls)
    metrics = {
        "episodes/turns": fmean(sum(turn.sampled for turn in rollout.turns) for rollout in rollouts),
        "episodes/out_of_turns": fmean(rollout.out_of_turns for rollout in rollouts),
        "episodes/no_answer": fmean(is_void(group, rollout) for group in groups for rollout in group.rollouts),
    }
    for name in tools:
        metrics[f"tools/{name}/calls"] = (calls[name, False] + calls[name, True]) / len(rollouts)
        metrics[f"tools/{name}/errors"] = calls[name, True] / len(rollouts)
    return metrics | ({"tools/bad_calls": calls[None, True] / len(rollouts)} if tools else {})


def agent_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """Return the share of each fault, and the means of the sequences and of the numbers that the agent named."""
    metrics = {f"agent/{fault}": fmean(each.fault == fault for each in rollouts) for fault in FAULTS}
    for name in dict.fromkeys(name for each in rollouts for name in each.reward_parts):
        metrics[f"agent/rewards/{name}"] = fmean(each.reward_parts.get(name, 0) for each in rollouts if not each.fault)
    return metrics | {"agent/sequences": fmean(len(each.sequences) for each in rollouts)}


def token_metrics(
    groups: list[Group], chosen: list[Group], advantages: list[float | None], mask_cut_off: bool
) -> dict[str, float]:
    """Count the tokens that were sampled in all `groups`, and those of the `chosen` ones that have an advantage."""
    sampled = sum(rollout.length for rollout in rollouts_of(groups))
    with_advantage = compress(rollouts_of(chosen), advantages)
    learnt = sum(rollout.length for rollout in with_advantage if not (mask_cut_off and rollout.cut_off))
    return {"tokens/sampled": sampled, "tokens/learnt": learnt, "tokens/learnt_share": learnt / max(1, sampled)}


def rollout_metrics(rollouts: list[Rollout], reward_names: list[str]) -> dict[str, float]:
    """Return the metrics of lengths and rewards. A value is NaN where too few rollouts were scored."""
    metrics = {"completions/clipped_ratio": fmean(rollout.cut_off for rollout in rollouts)}
    ended = [rollout for rollout in rollouts if not rollout.cut_off]
    for kind, some in (("length", rollouts), ("terminated_length", ended)):
        lengths = [rollout.length for rollout in some] or [0]
        metrics |= {f"completions/{name}_{kind}": f(lengths) for name, f in (("min", min), ("max", max))}
        metrics[f"completions/mean_{kind}"] = fmean(lengths)
    columns = {("reward", "reward_std"): [rollout.reward for rollout in rollouts if rollout.is_scored]}
    for index, name in enumerate(reward_names):
        values = (rollout.rewards[index] for rollout in rollouts)
        columns[f"rewards/{name}/mean", f"rewards/{name}/std"] = [value for value in values if not math.isnan(value)]
    for (mean, spread), given in columns.items():
        metrics |= {mean: fmean(given) if given else math.nan, spread: stdev(given) if given[1:] else math.nan}
    return metrics


@torch.no_grad()
def pass_metrics(logprobs: Tensor, rows: Rows, args: TrlConfig, has_sampler: bool) -> dict[str, float]:
    """Return the metrics of one pass, as means over the tokens that are learnt from."""
    mask, advantages, log_ratio = rows.mask.bool(), rows.advantages[:, None], logprobs - rows.old_logprobs
    if not mask.any():
        return {}
    if by_sequence := args.importance_sampling_level == "sequence":
        log_ratio = ((log_ratio * mask).sum(1) / rows.lengths)[:, None]
    ratio, high = log_ratio.exp(), args.epsilon_high or args.epsilon
    metrics = {"entropy": rows.entropy[mask].mean()}
    if rows.reference_logprobs is not None:
        drift = rows.reference_logprobs - logprobs
        metrics["kl"] = ((drift.expm1() - drift) * (ratio if args.use_bias_correction_kl else 1))[mask].mean()
    if has_sampler:
        gap = (rows.old_logprobs - rows.sampler_logprobs)[mask]
        metrics |= {SAMPLER_GAP: gap.abs().mean(), SAMPLER_GAP.replace("mean", "max"): gap.abs().max()}
        weights = gap.exp().clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
        metrics |= {f"sampling/importance_sampling_ratio/{f}": getattr(weights, f)() for f in ("min", "mean", "max")}

    def share(clipped: Tensor) -> Tensor:
        return (clipped if by_sequence else clipped[mask]).float().mean()

    below, above = (ratio < 1 - args.epsilon) & (advantages < 0), (ratio > 1 + high) & (advantages > 0)
    if args.loss_type == "cispo":
        metrics["cispo_clip_ratio"] = share((ratio > high) & (advantages > 0))
    elif args.loss_type not in ("sapo", "vespo"):  # these two clip nothing
        low_by_row, high_by_row = ((clipped & mask).sum(1) / rows.lengths for clipped in (below, above))
        clips = {"low_mean": share(below), "high_mean": share(above), "region_mean": share(below | above)}
        clips |= {"low_min": low_by_row.min(), "high_max": high_by_row.max()}
        metrics |= {f"clip_ratio/{name}": value for name, value in clips.items()}
    return dict(zip(metrics, torch.stack([value.float() for value in metrics.values()]).tolist(), strict=True))


def logged_samples(
    groups: list[Group],
    reward_names: list[str],
    step: int,
    first: int = 0,
    advantages: Sequence[Sequence[float | None]] = (),
) -> list[dict[str, object]]:
    """Return the rows of samples.jsonl. `first` numbers the first group, and `advantages` may have a list for each."""
    small = cache(thumbnail)
    return [
        {
            "step": step,
            "group": first + index,
            "prompt": with_thumbnails(rollout.prompt or group.problem["prompt"], small),
            "completion": with_thumbnails(rollout.completion, small),
            "answer": group.problem.get("answer"),
            "correct": rollout.correct if has_gold(group.problem) else None,
            **({"source": source} if (source := group.problem.get(SOURCE)) else {}),
            "formatted": rollout.formatted,
            "rewards": {
                name: None if math.isnan(value) else value
                for name, value in zip(reward_names, rollout.rewards, strict=True)
            },
            "reward": rollout.reward,
            **({"reward_parts": rollout.reward_parts} if rollout.reward_parts else {}),
            **({"fault": rollout.fault} if rollout.fault else {}),
            "advantage": advantages[index][place] if advantages else None,
        }
        for index, group in enumerate(groups)
        for place, rollout in enumerate(group.rollouts)
    ]


def kept_rows(group: Group, taken: list[Rollout], sides: Sequence[str], codec: PromptCodec, step: int) -> list[State]:
    """Return the rows of kept.jsonl for a group, in a layout that SFT or DPO reads."""
    return list(map(_with_image_column, _kept_rows(group, taken, sides, codec, step)))


def _with_image_column(row: State) -> State:
    """Move the images of a row's turns to a column, with paths that hold from any folder."""
    chats = {name: turns for name, turns in row.items() if name in ("prompt", "messages") and images_of(turns)}
    images = [
        each if each.startswith(EMBEDDED) else os.path.abspath(each) for t in chats.values() for each in images_of(t)
    ]
    plain = {
        name: [{k: v for k, v in turn.items() if k != "images"} for turn in turns] for name, turns in chats.items()
    }
    return row | plain | ({"images": images} if images else {})


def _kept_rows(group: Group, taken: list[Rollout], sides: Sequence[str], codec: PromptCodec, step: int) -> list[State]:
    row = {"step": step, "prompt": group.problem["prompt"], "answer": group.problem.get("answer")}
    replies = [each.messages or [{"role": "assistant", "content": each.text}] for each in taken]
    if sides:
        return [row | dict(zip(sides, replies, strict=True))] if taken else []

    def episode(prompt: Messages, said: Messages) -> State:
        first = {name: value for name, value in prompt[0].items() if name != "tools"}
        messages = [first, *prompt[1:], *_up_to_last_reply(said)]
        return {"step": step, "answer": row["answer"], "tools": codec.offered_tools(prompt), "messages": messages}

    return [
        episode(each.prompt, said) if each.prompt else row | {"completion": said}
        for each, said in zip(taken, replies, strict=True)
    ]


def _up_to_last_reply(messages: Messages) -> Messages:
    return messages[: max(place for place, turn in enumerate(messages) if turn["role"] == "assistant") + 1]

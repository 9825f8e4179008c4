"""Describe rollouts and micro-batches for the logs, under TRL's names wherever it has one."""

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
    """Return the metrics of answers, over the problems with a gold one. `eval_metric` or an agent turns them off."""
    is_scored = config.eval_metric or config.agent
    groups = [group for group in groups if has_gold(group.problem) and not is_scored]
    rollouts = rollouts_of(groups)
    if not rollouts:
        return {}

    def is_all_wrong_with_signal(group: Group) -> bool:
        return group.has_signal and not any(rollout.correct for rollout in group.rollouts)

    return {
        "accuracy": fmean(rollout.correct for rollout in rollouts),
        "lenient_accuracy": fmean(rollout.lenient_correct for rollout in rollouts),
        "format_rate": fmean(rollout.formatted for rollout in rollouts),
        "all_wrong_signal_rate": fmean(map(is_all_wrong_with_signal, groups)),
    }


def episode_metrics(groups: list[Group], tools: list[str], config: DataKeys) -> dict[str, float]:
    """Return the metrics of turns and calls, each as a mean over the episodes."""

    def has_no_answer(group: Group, rollout: Rollout) -> bool:
        """Say whether a rollout's last turn holds neither a call nor an answer."""
        needs_format = has_gold(group.problem) and not (config.eval_metric or config.own_judge)
        has_answer = config.answer_format.answers(rollout.text) if needs_format else rollout.text.strip()
        last_turn = (rollout.messages or [{}])[-1]
        return not (has_answer or last_turn.get("role") == "tool" or last_turn.get("tool_calls"))

    rollouts = rollouts_of(groups)
    calls = Counter(call for rollout in rollouts for call in rollout.calls)  # by (tool, whether it failed)
    metrics = {
        "episodes/turns": fmean(sum(turn.sampled for turn in rollout.turns) for rollout in rollouts),
        "episodes/out_of_turns": fmean(rollout.out_of_turns for rollout in rollouts),
        "episodes/no_answer": fmean(has_no_answer(group, rollout) for group in groups for rollout in group.rollouts),
    }
    for name in tools:
        metrics[f"tools/{name}/calls"] = (calls[name, False] + calls[name, True]) / len(rollouts)
        metrics[f"tools/{name}/errors"] = calls[name, True] / len(rollouts)
    if tools:
        metrics["tools/bad_calls"] = calls[None, True] / len(rollouts)
    return metrics


def agent_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """Return the share of each fault, the mean of each number that the agent named, and the mean count of sequences."""
    metrics = {f"agent/{fault}": fmean(rollout.fault == fault for rollout in rollouts) for fault in FAULTS}
    faultless = [rollout for rollout in rollouts if not rollout.fault]
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.reward_parts):
        metrics[f"agent/rewards/{name}"] = fmean(rollout.reward_parts.get(name, 0) for rollout in faultless)
    metrics["agent/sequences"] = fmean(len(rollout.sequences) for rollout in rollouts)
    return metrics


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
    for kind, subset in (("length", rollouts), ("terminated_length", ended)):
        lengths = [rollout.length for rollout in subset] or [0]
        metrics[f"completions/min_{kind}"] = min(lengths)
        metrics[f"completions/max_{kind}"] = max(lengths)
        metrics[f"completions/mean_{kind}"] = fmean(lengths)

    def add_mean_and_std(mean_name: str, std_name: str, values: list[float]) -> None:
        metrics[mean_name] = fmean(values) if values else math.nan
        metrics[std_name] = stdev(values) if len(values) > 1 else math.nan

    add_mean_and_std("reward", "reward_std", [rollout.reward for rollout in rollouts if rollout.is_scored])
    for index, name in enumerate(reward_names):
        given = [rollout.rewards[index] for rollout in rollouts if not math.isnan(rollout.rewards[index])]
        add_mean_and_std(f"rewards/{name}/mean", f"rewards/{name}/std", given)
    return metrics


@torch.no_grad()
def micro_batch_metrics(logprobs: Tensor, rows: Rows, args: TrlConfig, has_sampler: bool) -> dict[str, float]:
    """Return the metrics of one micro-batch, as means over the tokens that are learnt from."""
    mask = rows.mask.bool()
    advantages = rows.advantages[:, None]
    log_ratio = logprobs - rows.old_logprobs
    if not mask.any():
        return {}
    by_sequence = args.importance_sampling_level == "sequence"
    if by_sequence:
        log_ratio = ((log_ratio * mask).sum(1) / rows.lengths)[:, None]
    ratio = log_ratio.exp()
    metrics = {"entropy": rows.entropy[mask].mean()}
    if rows.reference_logprobs is not None:
        drift = rows.reference_logprobs - logprobs
        kl = (drift.expm1() - drift) * (ratio if args.use_bias_correction_kl else 1)
        metrics["kl"] = kl[mask].mean()
    if has_sampler:
        gap = (rows.old_logprobs - rows.sampler_logprobs)[mask]
        metrics[SAMPLER_GAP] = gap.abs().mean()
        metrics[SAMPLER_GAP.replace("mean", "max")] = gap.abs().max()
        weights = gap.exp().clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
        metrics["sampling/importance_sampling_ratio/min"] = weights.min()
        metrics["sampling/importance_sampling_ratio/mean"] = weights.mean()
        metrics["sampling/importance_sampling_ratio/max"] = weights.max()

    def share(clipped: Tensor) -> Tensor:
        return (clipped if by_sequence else clipped[mask]).float().mean()

    def share_by_row(clipped: Tensor) -> Tensor:
        return (clipped & mask).sum(1) / rows.lengths

    epsilon_high = args.epsilon_high or args.epsilon
    below = (ratio < 1 - args.epsilon) & (advantages < 0)
    above = (ratio > 1 + epsilon_high) & (advantages > 0)
    if args.loss_type == "cispo":
        metrics["cispo_clip_ratio"] = share((ratio > epsilon_high) & (advantages > 0))
    elif args.loss_type not in ("sapo", "vespo"):  # these two clip nothing
        metrics |= {
            "clip_ratio/low_mean": share(below),
            "clip_ratio/high_mean": share(above),
            "clip_ratio/region_mean": share(below | above),
            "clip_ratio/low_min": share_by_row(below).min(),
            "clip_ratio/high_max": share_by_row(above).max(),
        }
    values = torch.stack([value.float() for value in metrics.values()]).tolist()
    return dict(zip(metrics, values, strict=True))


def logged_samples(
    groups: list[Group],
    reward_names: list[str],
    step: int,
    first: int = 0,
    advantages: Sequence[Sequence[float | None]] = (),
) -> list[dict[str, object]]:
    """Return the records of samples.jsonl.

    `first` is the number of the first group. `advantages` is empty, or has a list for each group.
    """
    cached_thumbnail = cache(thumbnail)
    records = []
    for group_index, group in enumerate(groups):
        source = group.problem.get(SOURCE)
        for index, rollout in enumerate(group.rollouts):
            record: dict[str, object] = {
                "step": step,
                "group": first + group_index,
                "prompt": with_thumbnails(rollout.prompt or group.problem["prompt"], cached_thumbnail),
                "completion": with_thumbnails(rollout.completion, cached_thumbnail),
                "answer": group.problem.get("answer"),
                "correct": rollout.correct if has_gold(group.problem) else None,
            }
            if source:
                record["source"] = source
            record["formatted"] = rollout.formatted
            record["rewards"] = {
                name: None if math.isnan(value) else value
                for name, value in zip(reward_names, rollout.rewards, strict=True)
            }
            record["reward"] = rollout.reward
            if rollout.reward_parts:
                record["reward_parts"] = rollout.reward_parts
            if rollout.fault:
                record["fault"] = rollout.fault
            record["advantage"] = advantages[group_index][index] if advantages else None
            records.append(record)
    return records


def kept_rows(group: Group, taken: list[Rollout], sides: Sequence[str], codec: PromptCodec, step: int) -> list[State]:
    """Return the rows of kept.jsonl for a group, in a layout that SFT or DPO reads."""
    return list(map(_with_image_column, _kept_rows(group, taken, sides, codec, step)))


def _with_image_column(row: State) -> State:
    """Move the images of a row's turns to a column, with paths that hold from any folder."""
    chats = {name: turns for name, turns in row.items() if name in ("prompt", "messages") and images_of(turns)}
    images = [
        image if image.startswith(EMBEDDED) else os.path.abspath(image)
        for turns in chats.values()
        for image in images_of(turns)
    ]
    moved = dict(row)
    for name, turns in chats.items():
        moved[name] = [{key: value for key, value in turn.items() if key != "images"} for turn in turns]
    if images:
        moved["images"] = images
    return moved


def _kept_rows(group: Group, taken: list[Rollout], sides: Sequence[str], codec: PromptCodec, step: int) -> list[State]:
    row = {"step": step, "prompt": group.problem["prompt"], "answer": group.problem.get("answer")}
    replies = [rollout.messages or [{"role": "assistant", "content": rollout.text}] for rollout in taken]
    if sides:
        return [row | dict(zip(sides, replies, strict=True))] if taken else []

    def episode(prompt: Messages, reply: Messages) -> State:
        first_turn = {name: value for name, value in prompt[0].items() if name != "tools"}
        messages = [first_turn, *prompt[1:], *_up_to_last_reply(reply)]
        return {"step": step, "answer": row["answer"], "tools": codec.offered_tools(prompt), "messages": messages}

    return [
        episode(rollout.prompt, reply) if rollout.prompt else row | {"completion": reply}
        for rollout, reply in zip(taken, replies, strict=True)
    ]


def _up_to_last_reply(messages: Messages) -> Messages:
    last_reply = max(index for index, turn in enumerate(messages) if turn["role"] == "assistant")
    return messages[: last_reply + 1]

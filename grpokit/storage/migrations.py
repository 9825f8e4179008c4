"""Convert what an earlier release stored to the current format, as it is opened.

No other module knows of earlier releases.
"""

from collections.abc import Container
from itertools import zip_longest
from typing import Any

CONFIG_VERSION = RUN_VERSION = 3
CHECKPOINT_VERSION = SCORES_VERSION = 2
SPLIT_VERSION = 1
Stored = dict[str, Any]  # the contents of a stored file
_IGNORED = -100

# The fingerprints of the built-in rewards in earlier releases. An upgrade that replaces one is not a user's edit.
_SHIPPED_REWARDS = """e3d21ab4ef09b4fe df83abbb9a1ab277 05b6afcd157e6c4e 58845c71499cc0ee 31924fef947a9de5
60ea7afd37513409 12fa139c195f2493 d3d8e95fdbcf2cc6 7b20e3428dc545c1 9512b5a1b86a7fbf""".split()


# What GRPO did in version 1 where these keys were unset, or did not exist.
_GRPO_IN_VERSION_1: Stored = {"learning_rate": 2e-5, "warm_start": False, "labels": [], "validation_rows": 0}
_GRPO_IN_VERSION_1 |= {"auto_steps": False, "adam_beta1": 0.9, "max_completion_length": 256, "require_working": False}
_NEEDS_VALIDATION = ("eval_steps", "early_stopping_patience", "load_best_model_at_end")


def _without_dropped_keys(keys: Stored) -> Stored:
    """Replace two keys of version 2: a length limit that moved, and a guard against collapse that validation covers."""

    def is_off(value: object) -> bool:
        return str(value).lower() in ("false", "no", "off", "0")

    keys = dict(keys)
    if is_off(keys.pop("auto_length", None)):
        keys.setdefault("max_completion_length", 256)
    if is_off(keys.pop("collapse_returns", None)):
        keys.setdefault("validation_rows", 0)
    return keys


def current_config(keys: Stored, known: Container[str] | None = None) -> Stored:
    """Return a config's keys in the current format. `known` holds the keys of the class that will read the result.

    Version 1 shuffled the questions to hold some out, added nothing to a row's own messages, and tuned nothing.
    Neither it nor version 2 asked about a column that was left out, or about a list of texts.
    """
    version = str(keys.get("config_version"))
    current = _without_dropped_keys(keys)
    old_defaults: Stored = {}
    if version == "1":
        old_defaults = {"eval_split": "shuffle", "keep_prompts": True}
        if keys.get("recipe", "grpo") == "grpo":
            old_defaults |= _GRPO_IN_VERSION_1
    elif version == "2":
        old_defaults = {"eval_split": "hash"}
        if isinstance(keys.get("labels"), list):
            old_defaults["list_labels"] = True
    if version in ("1", "2"):
        old_defaults["max_rows_read"] = None
    current = {key: value for key, value in old_defaults.items() if known is None or key in known} | current
    if version in ("1", "2"):
        lists = "by_type" if keys.get("answer_lists", "auto") == "auto" else keys["answer_lists"]
        current |= {"answer_lists": lists, "ignore_fields": ["all"], "config_version": CONFIG_VERSION}
        current["skip_bad_rows"] = True  # those versions accepted a row with several boxes
    if "validation_rows" not in keys and any(map(keys.get, _NEEDS_VALIDATION)):
        current.pop("validation_rows", None)
    return current


def defaults_as_begun(record: Stored, keys: Stored) -> Stored:
    """Return the values that a run of an earlier release began with, for the keys whose default has changed."""
    version = record.get("first_version", RUN_VERSION)
    names = {1: [*_GRPO_IN_VERSION_1, "skip_bad_rows"], 2: ["skip_bad_rows"]}.get(version, ())
    return {name: keys[name] for name in names if name in keys}


def current_record(record: Stored) -> Stored:
    """Return a run's record in the current format, with a note of whether an earlier release began it.

    Such a run had fewer checks, and its rows and answers were read by other rules. The `cause` of a failure in
    version 1 is replaced, because it may quote a reward's exception.
    """
    version = record["format_version"]
    if version == RUN_VERSION:
        return record
    codes = {name: code for name, code in record.get("reward_fingerprints", {}).items() if code not in _SHIPPED_REWARDS}
    cause = {"cause": "A reward or the environment failed."} if record.get("reward_fault") and version == 1 else {}
    first = {"first_version": 1 if record.get("began_unchecked") else version, "was_read_otherwise": True}
    return record | cause | first | {"format_version": RUN_VERSION, "reward_fingerprints": codes}


def began_with_fewer_checks(record: Stored) -> bool:
    """Say whether a run began in an earlier release, so that it may finish whatever the current checks find."""
    return record.get("first_version", RUN_VERSION) < RUN_VERSION


def current_scores(scores: Stored) -> Stored:
    """Return an evaluation's scores in the current format.

    Version 1 listed answers as `problems` and other results as `rows`, and summed a row's log-likelihood.
    """
    if scores.get("format_version") != 1:
        return scores
    measure = scores.get("measure", "accuracy")
    results = []
    for answer, row in zip_longest(scores.get("problems", ()), scores.get("rows", ()), fillvalue=Stored()):
        result = {"value": answer.get("correct"), "weight": 1} | row | answer
        is_episode = isinstance(result.get("completion"), list)  # only its transcript tells it from a copy
        result.setdefault("variant", str(result["completion"]) if is_episode else "")
        results.append(result | {"value": row["value"] / row["weight"]} if measure == "perplexity" else result)
    rest = {name: value for name, value in scores.items() if name != "rows"}
    return rest | {"format_version": SCORES_VERSION, "measure": measure, "problems": results}


def _example(prompt: list[int], ids: list[int], labels: list[int], **more: object) -> Stored:
    return {
        "input_ids": prompt + ids,
        "labels": [_IGNORED] * len(prompt) + labels,
        "prompt_length": len(prompt),
        **more,
    }


def _current_example(old: Stored) -> Stored:
    if "chosen_ids" in old:
        sides = [_example(old["prompt_ids"], old[name], old[name]) for name in ("chosen_ids", "rejected_ids")]
        return old | {"prompt_length": len(old["prompt_ids"]), "pair": sides}
    start = next(index for index, label in enumerate(old["labels"]) if label != _IGNORED)
    names = ("old_logprobs", "old_values", "advantages", "returns")
    values = zip(*old.get("targets", ()), strict=True)
    return old | {"prompt_length": start, "columns": dict(zip(names, map(list, values), strict=False))}


def _examples_of_batch(batch: Stored, rollouts: int) -> list[Stored]:
    """Return the examples in a batch of version 1, which kept GRPO's round as TRL's padded tensors."""
    names = {"sampler_logprobs": "sampling", "old_logprobs": "old", "reference_logprobs": "ref"}
    seen = batch["completion_mask"].bool()
    examples = []
    for row, is_learnt in enumerate(batch.get("tool_mask", seen).bool()):
        ids = batch["completion_ids"][row]
        length = int(batch.get("lengths", seen.sum(1))[row])
        found = {ours: batch.get(f"{theirs}_per_token_logps") for ours, theirs in names.items()}
        columns = {name: values[row][is_learnt].tolist() for name, values in found.items() if values is not None}
        numbers = {"advantage": float(batch["advantages"][row]), "length": length, "share": 1}
        numbers["mean_length"] = max(1, int(batch["num_items_in_batch"])) / rollouts
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
        completion = ids[seen[row]].tolist()
        labels = ids.where(is_learnt, _IGNORED)[seen[row]].tolist()
        examples.append(_example(prompt, completion, labels, columns=columns, numbers=numbers))
    return examples


def current_loop_state(state: Stored, version: int, ranks: int) -> Stored:
    """Return a checkpoint's loop state in the current format.

    Version 1 had another form of example for each recipe, and a rollout with one sequence.
    """
    if version > 1:
        return state
    if "feed" in state:
        names = {"round", "waiting"} & set(state["feed"])
        lists = {name: list(map(_current_example, state["feed"][name])) for name in names}
        return state | {"feed": state["feed"] | lists}
    for group in (state.get("ahead") or {}).get("rollouts", ()):
        for rollout in group:
            prompt = {"token_ids": rollout.pop("prompt_ids")}
            rollout["sequences"] = [{"prompt": prompt, "turns": rollout.pop("turns")}]
    batches = state["_buffered_inputs"] or []
    rollouts = ranks * sum(len(batch["advantages"]) for batch in batches)
    feed = {"dealt": state["_step"], "batches": [_examples_of_batch(batch, rollouts) for batch in batches]}
    return state | {"feed": feed, "groups": {"streaks": state["streaks"], "ahead": state.get("ahead")}}


def with_long_integers_as_text(value: Any) -> Any:
    """Return a value as a JSON file's fingerprint has it. Earlier releases read 19 digits or more as text."""
    if isinstance(value, dict):
        return {key: with_long_integers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_long_integers_as_text, value))
    return str(value) if isinstance(value, int) and not -(10**17) < value < 10**18 else value


def ignored_images(keys: Stored) -> bool:
    """Say whether a run began in a release that treated a column of images like any other column."""
    return "vision" not in keys

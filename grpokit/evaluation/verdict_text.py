"""Put a comparison into words: an opening that anyone can read, and then the statistics."""

import math
from typing import Any

Comparison = dict[str, Any]  # as `grpokit compare --json` prints it
MAX_NAMED_FALLS = 3
OPTIMISTIC = (
    "This is optimistic: a checkpoint was chosen for its score on these same problems. Confirm it on other ones."
)
_CLOSER_FIT = "That shows a closer fit to such rows, not that answers are right."
_MEANS = {  # what each measure's rows hold, and what a rise is worth
    "perplexity": ("log-likelihood a token", _CLOSER_FIT),
    "margin": ("the chosen reply's lead in log-likelihood", _CLOSER_FIT),
    "reward": ("the reward model's score", "The run was trained on that model's scores, so read some replies too."),
}
_HEADINGS = {"format_only": "Only the format improved"}
_ADVICE = {
    "better": "Use it for this task",
    "mixed": "Use it only if that loss does not matter to you",
    "worse": "Do not use it",
    "format_only": "Use it only if you need the format",
    "no_better_than_guessing": "Do not rely on it",
    "no_clear_change": "There is no reason yet to prefer it to the original",
}


def _number(value: float, measure: str) -> str:
    if measure == "perplexity":
        return f"{math.exp(min(-value, 700)):,.2f}"
    return format(value, {"accuracy": ".1%", "score": ".3g"}.get(measure, "+.2f"))


def moved(change: Comparison, measure: str = "accuracy") -> str:
    return f"from {_number(change['before'], measure)} to {_number(change['after'], measure)}"


def _quoted(answer: str) -> str:
    words = " ".join(answer.split())
    ellipsis = "…" if len(words) > 40 else ""
    return f'"{words[:40]}{ellipsis}"'


def _measure(found: Comparison) -> str:
    return found.get("measure", "accuracy")


def _fall(fall: Comparison, measure: str) -> str:
    value = fall["value"][:60]
    where = f"where {fall['column'][:60]} is {value}" if fall["column"] else f"on {value}"
    return f"{where}, {moved(fall, measure)} ({fall['n']:,} problems)"


def _now(found: Comparison) -> str:
    """Say what the model does now, against before and against guessing."""
    measure = _measure(found)
    if measure == "accuracy":
        change = found["lenient_accuracy"]
        said = f"the model now gets {change['after']:.1%} of {found['n']:,} held-out problems right"
        if found["was_unread"]:
            said += ", where before most of its replies had no answer that could be read"
        else:
            said += f", against {change['before']:.1%} before"
    else:
        change = found
        name = found.get("metric") or (measure if measure == "perplexity" else _MEANS[measure][0])
        what = "problems" if measure == "score" else "rows"
        said = f"on {found['n']:,} held-out {what}, {name} went {moved(found, measure)}"
    if change["difference"] and not change.get("is_clear", change["verdict"] != "no_clear_change"):
        said += " (a difference that may be chance)"
    if guess := found["guessing"]:
        constant = _number(guess["constant_score"], measure)
        joint = "while" if guess["beats_constant"] else "but"
        said += f", {joint} always answering {_quoted(guess['constant_answer'])} gets {constant}"
    return said


def _losses(found: Comparison) -> list[str]:
    """Return a clause for each thing that the model has clearly lost."""
    falls = [_fall(fall, _measure(found)) for fall in found["falls"] if fall["verdict"] == "worse"]
    losses = [f"got worse {'; '.join(falls[:MAX_NAMED_FALLS])}"] if falls else []
    if found.get("accuracy", {}).get("verdict") == "worse" and found["lenient_accuracy"]["verdict"] != "worse":
        losses.append(f"is less often right in the format that it is asked for, {moved(found['accuracy'])}")
    if found.get("unscored_share", {}).get("verdict") == "better":
        losses.append(f"gives more replies that cannot be scored, {moved(found['unscored_share'])}")
    return losses


def _ordinary(kept: Comparison | None) -> str | None:
    """Return the clause on how many ordinary prompts the model still answers."""
    if not kept:
        return None
    what = "prompts of retain_data_path" if kept["is_own"] else "ordinary questions"
    if not kept["before"]:
        return f"could answer none of the {kept['n']} {what} before, so it had none to lose"
    if kept["is_clear_loss"]:
        return f"no longer answers {kept['lost']} of the {kept['before']} {what} that it answered before"
    return f"still answers {kept['before'] - kept['lost']} of the {kept['before']} {what} that it answered before"


def _advice(found: Comparison) -> str:
    verdict = found["verdict"]
    if verdict == "better" and (found.get("only_length") or _measure(found) in _MEANS):
        return "Read some replies before you use it"
    if verdict in ("no_clear_change", "format_only"):
        has_forgotten = (found["ordinary"] or {}).get("is_clear_loss")
        if _losses(found) or has_forgotten:
            return "Keep the original"
    return _ADVICE[verdict]


def opening(found: Comparison) -> str:
    """Return the verdict: what the model does now, what it lost, and whether to use it."""
    verdict = found["verdict"]
    heading = _HEADINGS.get(verdict) or verdict.replace("_", " ").capitalize()
    clauses = _losses(found)
    if ordinary := _ordinary(found["ordinary"]):
        clauses.append(ordinary)
    if verdict == "format_only":
        clauses.insert(0, f"follows the format more often, {moved(found['format_rate'])}")
    if found.get("only_length"):
        way = "longer" if found["length"]["difference"] > 0 else "shorter"
        clauses.insert(0, f"gives {way} answers, and that alone accounts for most of the rise")
    advice = _advice(found)
    second = f"It {', and '.join(clauses)}; {advice[0].lower()}{advice[1:]}" if clauses else advice
    waived = f" The run waived these checks: {', '.join(found['waived'])}." if found["waived"] else ""
    return f"{heading}: {_now(found)}. {second}.{waived}"


def _answer_lines(found: Comparison) -> list[str]:
    lines = []
    for name, label in (("lenient_accuracy", "Right"), ("accuracy", "Right in the format"), ("format_rate", "Format")):
        change = found[name]
        low, high = (f"{100 * end:+.1f}" for end in change["interval"])
        lines.append(
            f"{label}: {change['before']:.1%} to {change['after']:.1%}, {100 * change['difference']:+.1f} points "
            f"(95% interval {low} to {high}, p = {change['p_value']:.2g})."
        )
    lines.append(
        f"Of {found['n']:,} problems, {found['newly_right']:,} are newly right, "
        f"{found['newly_formatted']:,} were right and are now formatted, "
        f"and {found['newly_wrong']:,} are newly wrong."
    )
    if found["lenient_accuracy"]["verdict"] == "no_clear_change":
        points = f"{100 * found['detectable_difference']:.0f}"
        lines.append(f"With so few problems, a real change of under {points} points could easily go unseen.")
    if found["was_unread"] and found["lenient_accuracy"]["difference"] > 0:
        lines.append("The first score says little of what it knew, so some of the gain may be in how it replies.")
    return lines


def _value_lines(found: Comparison) -> list[str]:
    line = "{0}: {difference:+.3g} (95% interval {interval[0]:+.3g} to {interval[1]:+.3g}, p = {p_value:.2g})."
    counts = "Of {n:,} problems, it rose on {rose:,} and fell on {fell:,}.".format(**found)
    if found["measure"] != "score":
        what, worth = _MEANS[found["measure"]]
        return [line.format(what.capitalize(), **found), f"{counts} {worth}"]
    lines = [line.format(found["metric"], **found), counts]
    lines.append("Answers went from {before:.1f} to {after:.1f} tokens.".format(**found["length"]))
    if found["unscored"]:
        share = moved(found["unscored_share"])
        lines.append(f"The share that it could not score went {share}. Such a reply counts as the lowest score, or 0.")
    if found["only_reward"]:
        rise = moved(found["reward"], "score")
        lines.append(f"The trained reward did rise, {rise}, so it is learning something else.")
    return lines


def explain(found: Comparison) -> list[str]:
    """Return the lines that follow the verdict's opening."""
    measure = _measure(found)
    lines = _answer_lines(found) if measure == "accuracy" else _value_lines(found)
    if guess := found["guessing"]:
        lines.append(
            f"It answers {_quoted(guess['commonest_answer'])} most often, to {guess['commonest_share']:.0%} of them."
        )
    lines += [
        f"Source {name}: {moved(part, measure)} (p = {part['p_value']:.2g})."
        for name, part in found["by_source"].items()
    ]
    falls = found["falls"]
    if falls and falls[0]["verdict"] != "worse":
        lines.append(f"The largest fall is {_fall(falls[0], measure)}, which may be chance.")
    if found["ordinary"] and found["ordinary"]["examples"]:
        lost = found["ordinary"]["examples"][0]
        lines.append(f"To {_quoted(lost['question'])} it now says {_quoted(lost['completion'])}.")
    if not found["ordinary"] and measure != "perplexity":
        lines.append("What it lost on ordinary prompts is not known, because the two files share none.")
    if found["copies"]:
        lines.append(f"{found['copies']:,} rows are copies of other problems, and each problem counts once.")
    if found["left_out"]:
        lines.append(f"{found['left_out']:,} more held-out rows were left out, as too long, and are in no figure.")
    if found["optimistic"]:
        lines.append(OPTIMISTIC)
    return lines

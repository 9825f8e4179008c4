"""What a run folder says about its model: its held-out scores, its verdict, and how it was prompted."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from grpokit.config.key_groups import PromptKeys
from grpokit.data.prompts import Messages, preamble, shared_turns
from grpokit.errors import InputError
from grpokit.evaluation.comparison import compare
from grpokit.evaluation.score_file import Scores, read_scores
from grpokit.evaluation.verdict_text import Comparison, explain, moved
from grpokit.storage.folder import WARM_START, RunFolder, parse_line


@dataclass
class Results:
    """A run's held-out scores, and the verdict on them."""

    scores: dict[str, Scores] = field(default_factory=dict)  # "before" and "after", as far as they can be read
    warm_start: Scores | None = None
    comparison: Comparison | None = None
    sentence: str = "No verdict: this run has no held-out problems, so it cannot show what the model learnt."
    explanation: list[str] = field(default_factory=list)  # the statistics, and what each stage gave

    @property
    def stages(self) -> dict[str, Scores]:
        """The held-out scores that the run has so far, in their order."""
        stages = {
            "before": self.scores.get("before"),
            "after the warm start": self.warm_start,
            "after": self.scores.get("after"),
        }
        return {name: scores for name, scores in stages.items() if scores}


def _stage(name: str, before: Scores, after: Scores) -> str:
    """Say how far a stage moved the score that does not depend on the format."""
    found = compare(before, after)
    change = found.get("lenient_accuracy", found)
    is_clear = change.get("is_clear", change["verdict"] != "no_clear_change")
    way = "no clear change"
    if is_clear:
        way = "a clear gain" if change["difference"] > 0 else "a clear fall"
    return f"{name} took it {moved(change, before['measure'])}, which is {way}."


def _history(folder: RunFolder, results: Results) -> list[str]:
    """Say what the warm start and GRPO each gave, and where the run was cut short or rolled back."""
    chosen = folder.record().get("auto", {})
    scores = results.scores
    lines = []
    if len(scores) == 2 and results.warm_start:
        lines.append(_stage("The supervised warm start", scores["before"], results.warm_start))
        lines.append(_stage("GRPO then", results.warm_start, scores["after"]))
    if cut := chosen.get("cut_short"):
        warm_steps = chosen.get(WARM_START, {}).get("steps")
        unstarted = f"after {warm_steps} supervised steps, before GRPO began" if warm_steps else "before its first step"
        when = f"at step {cut['step']}" if cut["step"] else unstarted
        lines.append(f"{cut['by']} ended the run {when}.")
    scored = scores.get("before", {}).get("n")
    usable = folder.record().get("held_out", {}).get("scored", 0)
    if "scored_rows" in chosen and scored and scored < usable:
        lines.append(f"To fit max_minutes, the scores are of a sample of {scored:,} of the {usable:,} held-out rows.")
    for rollback in (chosen.get("warm_start", {}).get("went_back"), chosen.get("went_back")):
        if rollback:
            lines.append(rollback["reason"])
    for rollback in chosen.get("returns", ()):  # a run of an earlier release could roll back in mid-run
        lines.append(
            f"{rollback['cause']} by step {rollback['step']}, "
            f"so the run went back to the weights of step {rollback['back_to']}."
        )
    return lines


def read_results(folder: RunFolder) -> Results:
    """Read a run's held-out results. A damaged file costs the verdict, and nothing else."""
    results = Results()
    try:
        for when in ("before", "after"):
            file = folder.path / f"eval_{when}.json"
            if file.is_file():
                results.scores[when] = read_scores(file)
        with suppress(InputError):
            results.warm_start = read_scores(folder.path / f"eval_{WARM_START}.json")
        if len(results.scores) == 2:
            results.comparison = compare(results.scores["before"], results.scores["after"])
            results.sentence = results.comparison["sentence"]
            results.explanation = explain(results.comparison)
        elif "after" in results.scores:
            results.sentence = "No verdict: eval_before.json is missing."
        elif results.scores or folder.record()["state"] != "finished":
            results.sentence = "No verdict: this run has not finished. Continue it, or end it with grpokit finish."
        with suppress(InputError, ValueError):
            results.explanation += _history(folder, results)
    except InputError as error:
        cause = str(error).replace(f"{folder.path}/", "")
        results.sentence = f"No verdict: {cause}"
    return results


def first_samples(folder: RunFolder) -> list[dict[str, object]]:
    """Return one sample for each of the run's first prompts."""
    file = folder.path / "samples.jsonl"
    if not file.is_file():
        return []
    with file.open("rb") as log:
        samples = filter(None, map(parse_line, islice(log, 2000)))
        by_prompt = {str(sample["prompt"]): sample for sample in samples}
    return list(by_prompt.values())


def trained_preamble(folder: RunFolder, config: PromptKeys) -> Messages | None:
    """Return the turns that came before every question in training, or None where the prompts were plain text."""
    record = folder.record()
    if "preamble" in record:
        return record["preamble"]
    prompts = [sample["prompt"] for sample in first_samples(folder)]
    return shared_turns(prompts) if prompts else preamble(config)

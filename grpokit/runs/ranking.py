"""Compare finished runs with the first of them: what differs in their configs, and in their held-out scores."""

from typing import Any

from tabulate import tabulate

from grpokit.errors import InputError
from grpokit.evaluation.comparison import FORMAT_VERSION, compare
from grpokit.evaluation.score_file import headline, read_scores
from grpokit.evaluation.verdict_text import OPTIMISTIC, Comparison
from grpokit.storage.folder import RunFolder

_OUTPUT_KEYS = ("output_dir", "save_path")  # they differ between any two runs


def _stored(run: RunFolder) -> dict[str, object]:
    run.record()  # this refuses a folder that holds no run
    if not (run.path / "eval_after.json").is_file():
        raise InputError(f"{run.path} has no eval_after.json. Name a finished run that had held-out problems.")
    return run.keys()


def compare_runs(runs: list[RunFolder]) -> dict[str, Any]:
    configs = list(map(_stored, runs))
    scores = [read_scores(run.path / "eval_after.json") for run in runs]
    shared = [key for key in configs[0] if key not in _OUTPUT_KEYS and all(key in config for config in configs)]
    differing = [key for key in shared if any(config[key] != configs[0][key] for config in configs)]
    rows = []
    for run, config, own in zip(runs, configs, scores, strict=True):
        try:
            comparison = None if own is scores[0] else compare(scores[0], own, len(runs) - 1)
        except InputError as error:
            raise InputError(f"{runs[0].path} and {run.path}: {error}") from None
        measure = own["measure"]
        rows.append(
            {
                "run": str(run.path),
                "keys": {key: config[key] for key in differing},
                "score": own[measure],
                "interval": own["intervals"][measure],
                "shown": headline(own),
                "optimistic": bool(own.get("chosen_on_these_problems")),
                "waived": own.get("waived", []),
                "comparison": comparison,
            }
        )
    measure = scores[0].get("metric") or scores[0]["measure"]
    return {"format_version": FORMAT_VERSION, "measure": measure, "comparisons": len(runs) - 1, "runs": rows}


def describe_runs(found: dict[str, Any]) -> list[str]:
    def against_the_first(comparison: Comparison | None) -> str:
        if not comparison:
            return ""
        p_value = comparison.get("lenient_accuracy", comparison)["p_value"]
        return f"{comparison['verdict']} (p = {p_value:.2g})"

    table = [["run", *found["runs"][0]["keys"], f"{found['measure']} (95% interval)", "against the first"]]
    for row in found["runs"]:
        keys = (" ".join(str(value).split())[:40] for value in row["keys"].values())
        table.append([row["run"], *keys, row["shown"], against_the_first(row["comparison"])])
    lines = tabulate(table, tablefmt="plain", disable_numparse=True).splitlines()
    for row in found["runs"]:
        if row["comparison"] and row["comparison"]["falls"]:
            lines.append(f"{row['run']}: {row['comparison']['sentence']}")
        if row["waived"]:
            lines.append(f"{row['run']} waived these checks: {', '.join(row['waived'])}.")
        if row["optimistic"]:
            lines.append(f"{row['run']}: {OPTIMISTIC}")
    count = found["comparisons"]
    if count > 1:
        lines.append(f"Each p-value is multiplied by {count}, the number of comparisons.")
    return [*lines, "The intervals cover the choice of problems, and not the luck of a training seed."]

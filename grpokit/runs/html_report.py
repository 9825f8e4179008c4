"""Write report.html: one file that needs no network, and stays small however long the run."""

import base64
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from grpokit.console import printable
from grpokit.data.turns import images_of, readable
from grpokit.evaluation.changes import Pair, pair_up
from grpokit.evaluation.label_scores import confusions, label_scores
from grpokit.evaluation.score_file import Scores, measures
from grpokit.files import write_text
from grpokit.runs.alarms import Alarms
from grpokit.runs.charts import Chart, chart
from grpokit.runs.results import read_results
from grpokit.runs.time_spent import time_spent
from grpokit.storage.folder import VALIDATION_LOG, WARM_START, RunFolder, parse_line
from grpokit.storage.migrations import Stored

MAX_PROBLEMS = 300
MAX_GROUPS = 120
MAX_COMPLETIONS = 1000
MAX_CHARS = 1500
MAX_LABELS = 200
MAX_CONFUSIONS = 20
MAX_TEXT_BYTES = 3_000_000  # of the problems, and again of the groups
_CURVES = {
    "reward": "Reward",
    "eval_score": "Validation score",
    "eval_lenient_accuracy": "Validation accuracy",
    "eval_perplexity": "Validation perplexity",
    "eval_reward": "Validation reward",
    "eval_margin": "Validation margin of the chosen reply",
    "accuracy": "Accuracy of samples",
    "format_rate": "Format rate",
    "signal_rate": "Groups with a signal",
    "tokens/learnt_share": "Sampled tokens that were learnt from",
    "completions/mean_length": "Length in tokens",
    "episodes/turns": "Turns in an episode",
    "episodes/no_answer": "Episodes with no answer",
    "agent/error": "Attempts that raised an error",
    "agent/hang": "Attempts that hung",
    "agent/too_many_calls": "Attempts with too many calls",
    "kl": "KL",
    "entropy": "Entropy",
    "loss": "Loss",
    "loss/value": "Value loss",
    "rewards/accuracies": "Pairs ranked rightly",
    "teacher_agreement": "Agreement with the teacher",
    "learning_rate": "Learning rate",
}
_SHARES = (
    "eval_lenient_accuracy",
    "accuracy",
    "format_rate",
    "signal_rate",
    "rewards/accuracies",
    "teacher_agreement",
    "tokens/learnt_share",
    "episodes/no_answer",
    "agent/error",
    "agent/hang",
    "agent/too_many_calls",
)


def _shown(value: object) -> str:
    """Return a user's or a model's text without control characters, and without its middle if it is long."""
    text = printable(readable(value))
    if len(text) <= MAX_CHARS:
        return text
    return f"{text[: MAX_CHARS // 2]} […] {text[-MAX_CHARS // 2 :]}"


def _pictures(value: object) -> list[str]:
    """Return the thumbnails in some turns. A run's folder may be someone else's, so nothing else counts as one."""
    turns = [turn for turn in value if isinstance(turn, dict)] if isinstance(value, list) else []
    return [image for image in images_of(turns) if re.fullmatch(r"data:image/jpeg;base64,[\w+/=]+", str(image))]


def _size(*texts: Any) -> int:
    """Return the most bytes that the texts take on the page, where an escaped character takes up to five."""
    size = sum(len(picture) for text in texts for picture in _pictures(text))
    for shown in map(_shown, texts):
        escaped = sum(shown.count(character) for character in "<>&\"'")
        size += len(shown.encode()) + 4 * escaped
    return size


def _groups(file: Path) -> Iterator[list[Stored]]:
    """Yield groups from all through the log. They are found by seeking, because it may hold gigabytes."""
    size = file.stat().st_size if file.is_file() else 0
    if not size:
        return
    seen = set()
    completions = used = 0
    for index in range(MAX_GROUPS):
        # Steps of the golden ratio spread any first few positions evenly, so a limit favours no part of the run.
        position = index * 0.618034 % 1
        skipped = 1 if position else 0  # the first group after a seek may have lost its start
        with file.open("rb") as log:
            log.seek(int(position * size))
            found = groupby(filter(None, map(parse_line, log)), lambda row: (row["step"], row.get("group")))
            for key, rows in islice(found, skipped, skipped + 1):
                group = list(islice(rows, MAX_COMPLETIONS))
                if key not in seen:
                    seen.add(key)
                    completions += len(group)
                    used += _size(group[0]["prompt"], *(row["completion"] for row in group))
                    if completions > MAX_COMPLETIONS or used > MAX_TEXT_BYTES:
                        return
                    yield group


def _problems(before: Scores, after: Scores) -> Iterator[Pair]:
    """Yield the problems' results, first those that changed."""
    used = 0
    pairs = sorted(pair_up(before, after), key=lambda pair: -abs(pair[0]["value"] - pair[1]["value"]))
    for old, new in pairs:
        used += _size([old], old["question"], old.get("answer"), old["completion"], new["completion"])
        if used > MAX_TEXT_BYTES:
            return
        yield old, new


def _validation_curve(lines: list[Stored]) -> list[Stored]:
    """Return lines of validation.jsonl as metrics.jsonl would hold them."""
    curve = []
    for line in lines:
        name = "lenient_accuracy" if line["measure"] == "accuracy" else line["measure"]
        curve.append({"step": line["step"], f"eval_{name}": line["value"]})
    return curve


def _chart(title: str, key: str, curves: list[list[Stored]]) -> Chart | None:
    is_noisy = not key.startswith(("eval_", "learning_rate"))
    return chart(title, key, curves, ".0%" if key in _SHARES else ".5g", is_noisy)


def _run(folder: RunFolder) -> Stored:
    """Return what the template shows of one run."""
    record = folder.record()
    metrics = folder.read_lines("metrics.jsonl")
    results = read_results(folder)
    start = [line for line in folder.read_lines(VALIDATION_LOG) if line["step"] == 0][-1:]
    return {
        "name": folder.path.resolve().name,
        "record": record,
        "metrics": metrics,
        "curves": [*_validation_curve(start), *metrics],
        "scores": results.scores,
        "stages": results.stages,
        "warm_curve": _validation_curve(RunFolder(folder.path / WARM_START).read_lines(VALIDATION_LOG)),
        "comparison": results.comparison,
        "sentence": results.sentence,
        "explanation": results.explanation,
        "alarms": list(Alarms(metrics).raised.values()),
    }


@cache
def _template() -> Any:
    environment = Environment(loader=PackageLoader("grpokit.runs", ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"shown": _shown, "pictures": _pictures}
    script = (Path(__file__).parent / "report.js").read_text(encoding="utf-8")
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template("report.html.jinja", globals={"script": script, "script_checksum": checksum})


def write_report(folders: list[RunFolder], out: Path | None = None) -> Path:
    """Write the report of the first run, with the curves and verdicts of the others laid over it."""
    out = out or folders[0].path / "report.html"
    runs = list(map(_run, folders))
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder.path)} for run, folder in zip(runs, folders, strict=True)]
    first = runs[0]
    curves = [run["curves"] for run in runs]
    logged = dict.fromkeys(key for run in runs for row in run["metrics"][:10] for key in row)
    rewards = {key: key.split("/")[1] for key in logged if key.startswith("rewards/") and key.endswith("/mean")}
    rewards |= {key: f"{' '.join(key.split('/')[1:])}, in an episode" for key in logged if key.startswith("tools/")}
    rewards |= {key: key.removeprefix("agent/rewards/") for key in logged if key.startswith("agent/rewards/")}
    warm = [run["warm_curve"] for run in runs]
    charts = [_chart(f"{title}, in the warm start", key, warm) for key, title in _CURVES.items()]
    charts += [_chart(title, key, curves) for key, title in (_CURVES | rewards).items()]
    stages = list(first["stages"].values())
    tables = {when: measures(scores) for when, scores in first["stages"].items()}
    problems: list[Pair] = []
    # A comparison of accuracy has no "measure".
    if first["comparison"] and first["comparison"].get("measure") in (None, "score"):
        problems = list(islice(_problems(*first["scores"].values()), MAX_PROBLEMS))
    html = _template().render(
        runs=runs,
        run=first,
        tables=tables,
        labels=dict.fromkeys(label for table in tables.values() for label in table),
        label_scores=label_scores(stages)[:MAX_LABELS],
        confusions=confusions(stages[-1], MAX_CONFUSIONS) if stages else [],
        charts=list(filter(None, charts)),
        seconds=time_spent(first["record"], first["metrics"]),
        problems=problems,
        groups=sorted(_groups(folders[0].path / "samples.jsonl"), key=lambda group: group[0]["step"]),
    )
    write_text(out, html)
    return out

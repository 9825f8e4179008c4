"""Write report.html: one file, with no script, that needs no network."""

from typing import Any

from jinja2 import Environment, PackageLoader

from grpokit.runs.folder import RunFolder

CURVES = ("reward", "accuracy", "format_rate", "signal_rate", "completions/mean_length", "step_time")
MAX_POINTS = 500


def _curve(metrics: list[dict[str, Any]], key: str) -> dict[str, Any] | None:
    points = [(row["step"], row[key]) for row in metrics if row.get(key) is not None]
    if not points:
        return None
    last_step, low, high = points[-1][0], min(value for _, value in points), max(value for _, value in points)
    path = " ".join(
        f"{300 * step / last_step:.1f},{100 - 100 * (value - low) / (high - low or 1):.1f}"
        for step, value in points[:: len(points) // MAX_POINTS + 1]
    )
    return {"name": key, "low": low, "high": high, "last_step": last_step, "path": path}


def write_report(folder: RunFolder) -> None:
    metrics = folder.read_lines("metrics.jsonl")
    page = Environment(loader=PackageLoader("grpokit.runs", ""), autoescape=True).get_template("report.html.jinja")
    html = page.render(
        name=folder.path.resolve().name,
        run=folder.read("run.json"),
        scores={when: scores for when in ("before", "after") if (scores := folder.read(f"eval_{when}.json"))},
        curves=[curve for key in CURVES if (curve := _curve(metrics, key))],
    )
    folder.write_text("report.html", html)

"""Run three-line configs on five published sets, and print what each stage gave, beside a trivial baseline.

python -m benchmarks.real_tasks [--tasks svamp banking77] [--data FOLDER] [--key value ...]
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from grpokit.answers.format import AnswerFormat, completion_text
from grpokit.answers.gold import gold_answer
from grpokit.evaluation.score_file import Scores
from grpokit.runs.results import read_results
from grpokit.scoring.working import shows_working
from grpokit.storage.folder import RunFolder

Rows = list[dict[str, Any]]
SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def _shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))


def _lines(path: Path) -> Rows:
    return list(map(json.loads, path.read_text().splitlines()))


def svamp(data: Path) -> tuple[Rows, Rows]:
    """Only the answers are given. Variations of one story fall on both sides, as they would in a user's file."""
    rows = _shuffled(json.loads((data / "svamp/SVAMP.json").read_text()))
    rows = [{key: row[key] for key in ("Body", "Question", "Answer")} for row in rows]
    return rows[400:], rows[:400]


def gsm8k(data: Path) -> tuple[Rows, Rows]:
    train, test = (_shuffled(_lines(data / f"gsm8k/{side}.jsonl")) for side in ("train", "test"))
    bare = [row | {"answer": gold_answer(row["answer"])} for row in (*train[:300], *test[:200])]
    return bare[:300], bare[300:]


def banking77(data: Path) -> tuple[Rows, Rows]:
    train, test = (list(csv.DictReader((data / f"banking77/{side}.csv").open())) for side in ("train", "test"))
    return _shuffled(train)[:450], _shuffled(test)[:400]


def xquad(data: Path) -> tuple[Rows, Rows]:
    """The two sides share no article."""
    articles = _shuffled(json.loads((data / "xquad/xquad.en.json").read_text())["data"])

    def questions(some: Rows) -> Rows:
        parts = [part for article in some for part in article["paragraphs"]]
        return _shuffled([{"context": part["context"]} | asked for part in parts for asked in part["qas"]])

    return questions(articles[12:])[:300], questions(articles[:12])[:200]


def mbpp(data: Path) -> tuple[Rows, Rows]:
    rows = _shuffled(_lines(data / "mbpp/mbpp.jsonl"))
    train, test = ([row for row in rows if (11 <= row["task_id"] <= 510) == is_test] for is_test in (False, True))
    return train[:300], test[:200]


@dataclass
class Task:
    rows: Callable[[Path], tuple[Rows, Rows]]
    model: str = SMALL
    keys: dict[str, Any] = field(default_factory=dict)  # beside the three lines


STEP_BY_STEP = "Please reason step by step, and put your final answer within \\boxed{}."
TASKS = {
    "svamp": Task(svamp, LARGER),
    "gsm8k": Task(gsm8k, keys={"system_prompt": STEP_BY_STEP, "answer_tag": "boxed"}),
    "banking77": Task(banking77),
    "xquad": Task(xquad),
    "mbpp": Task(mbpp, keys={"reward_funcs": ["code_tests_reward_func"]}),
}


def tf_idf(train: Rows, test: Rows) -> float:
    """Return the best accuracy of logistic regression on the TF-IDF of words, or of runs of characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    sides = [([row["text"] for row in rows], [row["category"] for row in rows]) for rows in (train, test)]
    features = TfidfVectorizer(), TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    models = (make_pipeline(each, LogisticRegression(C=100, max_iter=1000)) for each in features)
    return max(model.fit(*sides[0]).score(*sides[1]) for model in models)


def _score(scores: Scores | None) -> str:
    return f"{scores.get('lenient_accuracy', scores.get('score')):.1%}" if scores else "none"


def _summary(name: str, run: RunFolder, sides: tuple[Rows, Rows], minutes: float) -> dict[str, object]:
    results = read_results(run)
    assert results.comparison, results.sentence
    before, after = results.scores.values()
    guess, kept, layout = results.comparison["guessing"], results.comparison["ordinary"], AnswerFormat()
    baseline = f"constant {guess['constant_score']:.1%}" if guess else "constant 0%"
    replies = [completion_text(each["completion"]) for each in after["problems"]]
    labels = run.keys()["labels"]
    return {
        "task": name,
        "before": _score(before),
        "warm start": _score(results.warm_start),
        "after": _score(after),
        "baseline": f"TF-IDF {tf_idf(*sides):.1%}" if name == "banking77" else baseline,
        "verdict": results.comparison["verdict"],
        "tokens": f"{before['mean_length']:.0f} to {after['mean_length']:.0f}",
        "working": f"{fmean(shows_working(reply, layout) for reply in replies):.0%}",
        "made-up labels": sum(each["prediction"] not in labels for each in after["problems"]) if labels else "",
        "ordinary": f"{kept['before'] - kept['lost']} of {kept['before']}",
        "minutes": f"{minutes:.1f}",
    }


def run_task(name: str, data: Path, folder: Path, flags: list[str]) -> dict[str, object]:
    task, sides = TASKS[name], TASKS[name].rows(data)
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / "train.jsonl", folder / "test.jsonl"]
    for file, rows in zip(files, sides, strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"model_name": task.model, "train_data_path": str(files[0]), "eval_data_path": str(files[1])}
    (config := folder / "config.yaml").write_text(json.dumps(keys | task.keys))
    command = [sys.executable, "-m", "grpokit", "train", "--config", config, "--output_dir", folder / "run"]
    started = time.perf_counter()
    subprocess.run([*map(str, command), "--overwrite", *flags], stdout=sys.stderr, check=True)
    return _summary(name, RunFolder(folder / "run"), sides, (time.perf_counter() - started) / 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--out", type=Path, default=Path("outputs/real-tasks"))
    options, flags = parser.parse_known_args()
    rows = [run_task(name, options.data, options.out / name, flags) for name in options.tasks]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()

"""Judge the stored replies of runs to the ordinary questions in both ways: by their right words, and by overlap.

python -m benchmarks.ordinary RUN [RUN ...]
"""

import argparse

from tabulate import tabulate

from grpokit.evaluation.retention import compare_retention
from grpokit.runs.results import read_results
from grpokit.storage.folder import RunFolder


def judged(run: RunFolder) -> list[str]:
    sides = [scores["ordinary"] for scores in read_results(run).scores.values()]
    without_words = [[{key: reply[key] for key in ("question", "completion")} for reply in side] for side in sides]
    cells = [str(run.path)]
    for found in filter(None, (compare_retention(*sides), compare_retention(*without_words))):
        clear = ", a clear loss" if found["is_clear_loss"] else ""
        cells.append(f"{found['before'] - found['lost']} of {found['before']}{clear}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=RunFolder)
    print(tabulate(map(judged, parser.parse_args().runs), ["run", "kept, by words", "kept, by overlap"], "github"))


if __name__ == "__main__":
    main()

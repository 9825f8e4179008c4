"""Compare two evaluation files, problem by problem, and give a verdict."""

import argparse
from pathlib import Path

from grpokit.console import print_json
from grpokit.errors import InputError
from grpokit.evaluation.file import read_scores


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="grpokit compare", description=__doc__)
    parser.add_argument("before", metavar="BEFORE", type=Path)
    parser.add_argument("after", metavar="AFTER", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of words")
    options = parser.parse_args(arguments)
    before, after = read_scores(options.before), read_scores(options.after)

    from grpokit.evaluation.comparison import compare, explain  # loads SciPy

    try:
        comparison = compare(before, after)
    except InputError as error:
        raise InputError(f"{options.before} and {options.after}: {error}") from None
    if options.json:
        print_json(comparison, indent=1)
    else:
        print(*explain(comparison), comparison["sentence"], sep="\n")

"""Compare two evaluation files, or each run folder with the first, problem by problem, and give a verdict."""

from pathlib import Path

from grpokit.config.command_line import Parser
from grpokit.console import print_json, printable
from grpokit.errors import InputError
from grpokit.evaluation.score_file import read_scores
from grpokit.storage.folder import RunFolder


def main(arguments: list[str]) -> None:
    parser = Parser("compare", __doc__)
    parser.add_argument("before", metavar="BEFORE", type=Path, help="an evaluation file, or a finished run's folder")
    parser.add_argument("after", metavar="AFTER", type=Path, nargs="+", help="another file, or one or more folders")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of words")
    options = parser.parse_args(arguments)
    paths = [options.before, *options.after]
    if any(path.is_dir() for path in paths) or len(paths) > 2:
        from grpokit.runs.ranking import compare_runs, describe_runs  # loads SciPy

        found = compare_runs([RunFolder(path) for path in paths])
        lines = describe_runs(found)
    else:
        before, after = map(read_scores, paths)

        from grpokit.evaluation.comparison import compare  # loads SciPy
        from grpokit.evaluation.verdict_text import explain

        try:
            found = compare(before, after)
        except InputError as error:
            raise InputError(f"{paths[0]} and {paths[1]}: {error}") from None
        lines = [found["sentence"], *explain(found)]
    if options.json:
        print_json(found, indent=1)
    else:
        print(printable("\n".join(lines)))

"""Write report.html in a run's folder. The curves and verdicts of further runs are laid over the first's."""

import argparse
from pathlib import Path

from grpokit.console import printable
from grpokit.runs.folder import RunFolder


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="grpokit report", description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=RunFolder, help="a run's output_dir")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write it here instead")
    options = parser.parse_args(arguments)

    from grpokit.runs.report import write_report  # loads SciPy

    print(printable(str(write_report(options.runs, options.out))))

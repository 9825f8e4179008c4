"""Write report.html in a run's folder. The curves and verdicts of further runs are laid over the first's."""

from pathlib import Path

from grpokit.config.command_line import Parser
from grpokit.console import printable
from grpokit.errors import InputError
from grpokit.files import check_writable
from grpokit.storage.folder import RunFolder


def main(arguments: list[str]) -> None:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=RunFolder, help="a run's output_dir")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write it here instead")
    options = parser.parse_args(arguments)

    for run in options.runs:
        run.record()  # this refuses a folder that holds no run
    out = options.out
    if out and (out.is_dir() or out.suffix != ".html" or not out.parent.is_dir()):
        raise InputError(f"--out: {out} cannot take the report. Name an .html file in a folder that exists.")
    if out and out.exists() and "· grpokit</title>".encode() not in out.read_bytes():
        raise InputError(f"--out: {out} exists, and is not a report. Name another file.")
    if out:
        check_writable("--out", out.parent)
    else:
        check_writable("RUN", options.runs[0].path)

    from grpokit.runs.html_report import write_report  # loads SciPy

    print(printable(str(write_report(options.runs, options.out))))

"""Time the report of a 10,000-step run: writing it, and opening it in headless Chromium. A real run is stretched."""

import argparse
import shutil
import tempfile
import time
from itertools import cycle, groupby
from pathlib import Path

from playwright.sync_api import sync_playwright

from grpokit.runs.html_report import write_report
from grpokit.storage.folder import LOGS, RunFolder

STEPS = 10_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def stretch(source: RunFolder, target: RunFolder) -> None:
    shutil.copytree(source.path, target.path, ignore=shutil.ignore_patterns("checkpoint-*", "adapter", *LOGS))
    for name in LOGS:
        steps = [list(rows) for _, rows in groupby(source.read_lines(name), lambda row: row["step"])]
        numbered = zip(range(1, STEPS + 1), cycle(steps))
        target.append(name, (row | {"step": step} for step, rows in numbered for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder, help="a finished run, such as outputs/demo")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        stretch(parser.parse_args().run, long := RunFolder(Path(folder, "long")))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        started = time.perf_counter()
        file = write_report([long])
        written = time.perf_counter()
        page.goto(file.as_uri())
        page.screenshot()  # so that it has been drawn
        print(f"logs {sum((long.path / name).stat().st_size for name in LOGS) / 1e6:,.0f} MB", end=", ")
        print(f"report {file.stat().st_size / 1e6:.2f} MB, written in {written - started:.1f} s", end=", ")
        print(f"opened in {time.perf_counter() - written:.1f} s")


if __name__ == "__main__":
    main()

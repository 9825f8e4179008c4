"""The predictions that have been made so far, in a hidden file beside the output, so that a stop loses one batch."""

import json
from collections.abc import Iterator
from pathlib import Path

from grpokit.data.records import Fields
from grpokit.files import explained_writing, write_text

JOURNAL_VERSION = 1


class Journal:
    """A file of the predictions so far, in JSON Lines.

    The first line says what is being predicted, and each of the others holds a batch's results.
    """

    def __init__(self, out: Path, job: dict[str, object]) -> None:
        """Open the journal of this `job`, which names the input and the weights. Any other job's is started afresh."""
        self.path = out.with_name(f".{out.name}.unfinished")
        self.count = 0
        header = json.dumps({"format_version": JOURNAL_VERSION, **job}) + "\n"
        if not self.path.is_file() or self._first_line() != header.encode():
            write_text(self.path, header)
        with self.path.open("r+b") as file:
            end = len(file.readline())
            for line in iter(file.readline, b""):
                if line.endswith(b"\n"):  # a line without its end was torn by a crash
                    self.count += len(json.loads(line))
                    end += len(line)
            file.truncate(end)

    def _first_line(self) -> bytes:
        with self.path.open("rb") as file:
            return file.readline()

    def add(self, results: list[Fields]) -> None:
        with explained_writing(self.path.parent), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(results, default=str) + "\n")
        self.count += len(results)

    def __iter__(self) -> Iterator[Fields]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from json.loads(line)

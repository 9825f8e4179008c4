"""Plain text, streamed from files of any size."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from grpokit.config.shared_config import SharedConfig
from grpokit.data.columns import plain_name
from grpokit.data.conversion import Source, converted_rows, source_names
from grpokit.data.problems import Problem, check_text
from grpokit.data.records import Fields
from grpokit.data.sources import source_files
from grpokit.errors import InputError, MissingColumnError

SHUFFLED_CHARS = 32 << 20  # characters that are shuffled at a time, which is all that is held in memory
KNOWN_DOCUMENTS = 1000  # the number of documents that the checks read


@dataclass(frozen=True)
class Documents:
    """A stream of plain-text documents. Each iteration reads the source again.

    A row has the document as `text`, and its opening as `prompt`, for code that expects one.
    """

    source: Source
    config: SharedConfig
    is_eval_data: bool = False
    held_out: bool | None = None  # which side of eval_fraction; None is both
    skipped: int = 0  # how many of the first documents are set aside for validation

    def _convert(self, fields: Fields, place: str) -> Problem:
        named = {plain_name(name): value for name, value in fields.items()}
        wanted = self.config.text_column
        parts = [named[name] for name in map(plain_name, wanted) if name in named]
        if not parts:
            raise MissingColumnError(
                f"{place}: there is no column {wanted[0]}. The columns are: {', '.join(fields)}. Set text_column."
            )
        if any(isinstance(part, list | dict) for part in parts):
            raise ValueError("text_column does not hold text. Name a column that does")
        text = "\n".join(str(part).strip() for part in parts if part is not None)
        check_text(text)
        return {"prompt": text[: min(200, len(text) // 2 + 1)], "question": text, "text": text}

    def _is_held_out(self, text: str) -> bool:
        """Decide by the text whether it is held out, so that two copies never end up on both sides."""
        return random.Random(zlib.crc32(text.encode(), self.config.seed)).random() < self.config.eval_fraction

    def __iter__(self) -> Iterator[Problem]:
        return islice(self._rows(), self.skipped, None)

    def _rows(self) -> Iterator[Problem]:
        is_empty = True
        for row in converted_rows(self.source, self.config, self.is_eval_data, lambda table: self._convert):
            if row["text"].strip() and (self.held_out is None or self.held_out == self._is_held_out(row["text"])):
                is_empty = False
                yield row
        if is_empty:
            fix = "Give a file with text" if self.held_out is None else "Change eval_fraction, or add text"
            raise InputError(f"{', '.join(source_names(self.source))} leaves no document to use. {fix}.")

    def side(self, held_out: bool) -> "Documents":
        return replace(self, held_out=held_out)

    def without_first(self, count: int) -> tuple[list[Problem], "Documents"]:
        """Return the first documents, and the others."""
        return list(islice(self, count)), replace(self, skipped=count)

    def shuffled(self, epoch: int) -> Iterator[str]:
        rng = random.Random(f"{self.config.seed} {epoch}")
        rows = iter(self)
        while True:
            texts = []
            size = 0
            while size < SHUFFLED_CHARS and (row := next(rows, None)):
                texts.append(row["text"])
                size += len(row["text"]) + 64  # 64 for the overhead of a string object
            if not texts:
                return
            rng.shuffle(texts)
            yield from texts

    def known_rows(self) -> list[Problem]:
        """Return the first few rows. The last also holds the files' sizes, so a fingerprint notices most changes."""
        *rows, last = islice(self, KNOWN_DOCUMENTS)
        files = [file for name in source_names(self.source) for file in source_files(name, self.config)]
        return [*rows, last | {"file_sizes": [file.stat().st_size for file in files]}]

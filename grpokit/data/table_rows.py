"""Rows from CSV and TSV, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from grpokit.console import note
from grpokit.data.columns import plain_name
from grpokit.data.records import MAX_ROW_CHARS, Record, bounded_lines
from grpokit.errors import InputError

SEPARATORS = "\t,;|"
NO_SEPARATOR = "\x1f"  # for a table with one column, whose commas are text
_TOTALS = ("total", "totals", "grand total", "subtotal")
HEAD_RECORDS = 50  # the header and the separator are sought in this many records


class CsvRecord(NamedTuple):
    """A record of a CSV or TSV file, split into its cells."""

    line: int  # the number of its first line
    cells: list[str]  # without the empty ones at the end
    width: int  # the number of cells, with those empty ones


def _records(file: IO[str], path: Path, separator: str, quoted: bool = True) -> Iterator[CsvRecord]:
    """Yield the records, apart from blank ones, Markdown's code fences and Excel's opening sep= line."""
    file.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = (re.sub(r'"[ ]+$', '"', line) for line in bounded_lines(file, path))
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\x1a") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if (
                cells
                and not re.fullmatch(r"```\w*", "".join(cells))
                and not (line == 1 and cells[0].lower().startswith("sep="))
            ):
                yield CsvRecord(line, cells, len(raw))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"{path}, line {line}: {error}. Close the quote, and double any quote inside it.") from None


def _head(file: IO[str], path: Path, separator: str) -> list[CsvRecord]:
    head: list[CsvRecord] = []
    try:
        head.extend(islice(_records(file, path, separator), HEAD_RECORDS))
    except csv.Error:
        if separator == "\t":
            return list(islice(_records(file, path, separator, quoted=False), HEAD_RECORDS))
    return head


def _named_header(head: list[CsvRecord], names: Collection[str]) -> CsvRecord | None:
    """Return the record with the most known column names."""

    def known(record: CsvRecord) -> int:
        return sum(plain_name(cell) in names for cell in record.cells) if len(record.cells) > 1 else 0

    # One known name is too little reason to skip rows that look like data. Two outweigh a title with a date in it.
    above_data = takewhile(lambda record: len(record.cells) < 2 or not _looks_like_data(record.cells), head)
    best = max([*above_data, *(record for record in head if known(record) > 1)], key=known, default=None)
    return best if best and known(best) else None


def _looks_like_data(cells: list[str]) -> bool:
    return any(re.fullmatch(r"[-$]?\d[\d.,]*", cell) or len(cell) > 40 or cell.endswith(("?", "？")) for cell in cells)


def _usual_width(head: list[CsvRecord]) -> tuple[int, int]:
    """Return the commonest number of cells above one, and how many records have it."""
    widths = Counter(len(record.cells) for record in head if len(record.cells) > 1)
    return widths.most_common(1)[0] if widths else (0, 0)


def _has_valid_quotes(file: IO[str], path: Path, separator: str) -> bool:
    try:
        return all(_records(file, path, separator))
    except csv.Error:
        return False


def read_table(file: IO[str], path: Path, names: Collection[str]) -> tuple[Iterator[Record], str]:
    """Return the rows and the separator. `names` are the column names that would mark a header."""
    heads = {separator: _head(file, path, separator) for separator in SEPARATORS}

    def score(separator: str) -> tuple[bool, int]:
        has_header = _named_header(heads[separator], names) is not None
        return has_header, _usual_width(heads[separator])[1]

    separator = max(heads, key=score)
    head = heads[separator]
    width = _usual_width(head)[0]
    header = _named_header(head, names)
    if not header and head and len(head[0].cells) == 1 and plain_name(head[0].cells[0]) in names:
        separator = NO_SEPARATOR
        header = head[0]
        head = head[:1]
    elif not width:
        if head:
            raise InputError(
                f"{path} has one column only, and no header that names it. Put a comma or a tab between question and "
                "answer, or a line with the word question above them."
            )
        return iter(()), separator

    first = header or next(record for record in head if len(record.cells) > 1)
    if header or not _looks_like_data(first.cells):
        columns = first.cells
        start = first.line + 1
        repeated = [name for name, count in Counter(filter(None, columns)).items() if count > 1]
        if repeated:
            raise InputError(f"{path}, line {first.line}: two columns are called {repeated[0]}. Rename one.")
    else:
        columns = ["question", "answer"] if width == 2 else [str(n + 1) for n in range(width)]
        start = first.line
        note(f"{path} has no header: from line {start} on, its columns are read as {', '.join(columns)}.")

    # Many TSV files have no quoting, and a quotation mark in them is just text.
    quoted = separator not in ("\t", NO_SEPARATOR) or _has_valid_quotes(file, path, separator)

    usual_width = Counter(record.width for record in head).most_common(1)[0][0]

    def rows() -> Iterator[Record]:
        try:
            for line, cells, width in _records(file, path, separator, quoted):
                place = f"{path}, line {line}"
                if line < start or cells == columns:  # a title, or the header of a file that was appended
                    continue
                if cells[0].casefold().rstrip(":") in _TOTALS:
                    note(f"{place}: left out, as a spreadsheet's row of totals.")
                elif len(cells) > len(columns) or (width > max(usual_width, first.width) and len(cells) > 2):
                    fix = f"Quote any text that holds {separator!r}"
                    yield Record(place, {}, f"{width} cells for {len(columns)} columns. {fix}")
                else:
                    padded = cells + [""] * (len(columns) - len(cells))
                    yield Record(place, {name: cell for name, cell in zip(columns, padded, strict=True) if name})
        except csv.Error as error:
            raise InputError(str(error)) from None

    return rows(), separator

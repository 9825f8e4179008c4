"""Pay for a query that gives the same rows as the gold one."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from grpokit import completion_text

MAX_ROWS, MAX_BYTES = 10_000, 100_000  # of a result, and of one value in it
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def run_query(database: str, query: str, seconds: float) -> Counter[tuple[Any, ...]]:
    """Its rows, in any order. A model wrote the query, so it may only read, and only for so long."""
    deadline = time.monotonic() + seconds
    with closing(sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        return Counter(connection.execute(query).fetchmany(MAX_ROWS))


def query_in(text: str) -> str:
    """From the first SELECT or WITH that starts a line, to a semicolon, a fence or a blank line."""
    found = re.search(r"(?ims)^[ \t]*((?:select|with)\b.*?)(?:;|```|\n\n|\Z)", text)
    return found[1] if found else "no query"


def execution_accuracy(completions: list[Any], db: list[str], gold_sql: list[str], seconds: float = 1.0) -> list[float]:
    """`db` and `gold_sql` are columns of the data. A gold query that fails is a fault of the data, so it raises."""

    def score(completion: Any, database: str, gold: str) -> float:
        expected = run_query(database, gold, seconds)
        try:
            return float(run_query(database, query_in(completion_text(completion)), seconds) == expected)
        except (sqlite3.Error, ValueError):
            return 0.0

    return list(map(score, completions, db, gold_sql))

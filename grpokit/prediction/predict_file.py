"""Run a trained model over new rows, and write them out with its answers."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note, warn, world_size
from grpokit.data.new_rows import NewRows
from grpokit.data.records import Fields
from grpokit.data.sources import source_files
from grpokit.errors import InputError
from grpokit.files import check_writable, digest, explained_writing, flush
from grpokit.prediction.journal import Journal
from grpokit.prediction.tables import WRITERS
from grpokit.runs.opening import open_run
from grpokit.storage.saved_weights import find_weights, saved_weights
from grpokit.timing import ProgressLines


def _check_target(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in WRITERS or out.is_dir():
        raise InputError(f"--out: {out} cannot take the rows. Name a file that ends in .csv, .jsonl or .parquet.")
    check_writable("--out", out.absolute().parent)
    if out.exists() and not overwrite:
        raise InputError(f"--out: {out} exists. Pass --overwrite to replace it, or name another file.")


def _survey(rows: NewRows, source: str, skip_bad_rows: bool) -> tuple[int, int]:
    """Check every row before any weights load. Return their number, and the bytes of the longest prompt."""
    count = longest = 0
    first_fault = None
    with ProgressLines("Reading the rows"):
        for row in rows:
            count += 1
            first_fault = first_fault or row.fault
            if row.problem:
                text = "".join(turn["content"] + turn.get("tools", "") for turn in row.problem["prompt"])
                longest = max(longest, len(text.encode()))
            elif not skip_bad_rows:
                raise InputError(f"{row.fault} To leave such rows without a prediction, pass --skip_bad_rows.")
    if not longest:
        raise InputError(first_fault or f"{source} holds no rows. Give a file with some.")
    return count, longest


def _answer(rows: NewRows, count: int, config: SharedConfig, weights: str, journal: Journal) -> None:
    """Answer the rows that the journal lacks, and add the results to it."""
    from grpokit.runs.trained_model import load_sampler, with_weights  # this loads torch

    config = with_weights(config, weights, "RUN")
    sampler = load_sampler(config, samples_much=True)
    from grpokit.evaluation.greedy import batch_size  # these come after Unsloth, if it is used
    from grpokit.prediction.answering import answer_rows

    waiting = islice(rows, journal.count, None)
    with ProgressLines("Predicting", count, journal.count) as progress:
        while batch := list(islice(waiting, batch_size(sampler))):
            journal.add(answer_rows(sampler, batch, config, progress))
            progress.done = journal.count


def _write(out: Path, rows: NewRows, journal: Journal, added: list[str]) -> None:
    def own_name(name: str, fields: Fields) -> str:
        """Return the name for a column of the input, which gives way where we add one of that name."""
        is_taken = name in added
        while is_taken:
            name = f"data_{name}"
            is_taken = name in fields
        return name

    def joined() -> Iterator[Fields]:
        for (_, _, fields, _), result in zip(rows.entries(), journal, strict=True):
            own = {own_name(name, fields): value for name, value in fields.items()}
            yield own | {name: result.get(name) for name in added}

    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        with ProgressLines(f"Writing {out}"), explained_writing(out.parent):
            WRITERS[out.suffix.lower()](partial, joined, added)
            flush(partial)
            partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def predict(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    skip_bad_rows: bool = False,
    question_column: str | Sequence[str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the rows of `file` to `out`, with `prediction` and `completion` added, and `confidence` for labels.

    `run` is a finished run's folder, or a checkpoint in one. After a stop, the same call continues.
    """
    weights = os.path.expanduser(run)
    source = os.fspath(file)
    out = Path(out).expanduser()
    if world_size() > 1:
        raise InputError("grpokit predict runs in one process. Start it without torchrun.")
    _check_target(out, overwrite)
    overrides: dict[str, object] = {}
    if question_column:
        overrides = {"question_column": question_column, "question_template": None}
    overrides["encoding"] = encoding
    folder, config = open_run(Path(weights), trust_remote_code, runs_tools=True, overrides=overrides)
    if config.data_kind == "text":
        raise InputError(f"The run in {folder.path} learnt plain text, and answers no questions. Use grpokit chat.")
    config = config.model_copy(update={"vision": False} if config.vision is None else {})
    weights_id = saved_weights(find_weights(weights, "RUN"))

    from grpokit.runs.results import trained_preamble  # this loads SciPy

    reading = folder.record().get("reading", {})
    if question_column:
        reading = reading | {"layouts": []}
    rows = NewRows(source, config, reading, trained_preamble(folder, config) or [])
    count, longest = _survey(rows, source, skip_bad_rows)
    for key in ("max_prompt_length", "max_seq_length"):  # no text has more tokens than bytes
        config = config.with_keys(**{key: getattr(config, key) + longest})

    out.parent.mkdir(parents=True, exist_ok=True)
    inputs = [digest(path) for path in source_files(source, config)] or [source]
    journal = Journal(out, {"input": inputs, "weights": weights_id, "reading": [question_column, encoding]})
    if journal.count:
        note(f"Continuing after row {journal.count:,} of {count:,}.")
    try:
        if journal.count < count:
            _answer(rows, count, config, weights, journal)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Stopped after row {journal.count:,}. The same command continues.") from None
    added = ["prediction", "completion"]
    if config.label_names and not config.has_episodes:
        added.append("confidence")
    _write(out, rows, journal, added)
    faults = (result["fault"] for result in journal if "fault" in result)
    if first := next(faults, None):
        fault_count = 1 + sum(1 for _ in faults)
        warn(f"{fault_count:,} of {count:,} rows have no prediction. The first: {first}")
    journal.path.unlink()
    note(f"Wrote {count:,} rows to {out}.")
    return out

"""Score a model on the config's held-out problems, print the scores, and write each problem's result."""

from pathlib import Path

from tabulate import tabulate

from grpokit.cli.project import parse_with_keys, read_as_data
from grpokit.config.command_line import Parser, count
from grpokit.config.earlier_runs import following_run, image_keys, run_holding
from grpokit.console import is_main_rank, note, printable
from grpokit.data.splits import read_held_out
from grpokit.errors import InputError
from grpokit.evaluation.score_file import measures
from grpokit.files import check_writable, write_json


def _check_target(out: Path, overwrite: bool) -> None:
    check_writable("--out", out.absolute().parent)
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a file, such as {out / 'scores.json'}.")
    if out.exists() and out.stat().st_size and not overwrite:
        raise InputError(f"--out: {out} exists. Pass --overwrite to replace it, or name another file.")


def main(arguments: list[str]) -> None:
    parser = Parser("eval", __doc__)
    parser.add_argument(
        "--adapter", metavar="DIR", help="an adapter, a checkpoint or a run. Default: the untrained model"
    )
    parser.add_argument("--out", metavar="FILE", help="the evaluation file to write, for grpokit compare")
    parser.add_argument("--limit", metavar="N", type=count, help="score only the first N problems")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE")
    cls, options = parse_with_keys(parser, arguments)
    overrides = options.overrides
    adapter = options.adapter
    if not options.out:
        parser.error("Name the evaluation file to write, as --out FILE")
    if "eval_data_path" in overrides:
        overrides.setdefault("eval_fraction", 0)
    out = Path(options.out).expanduser()
    _check_target(out, options.overwrite)
    config = read_as_data(cls, options.config, overrides, fallback={"train_data_path": "-"})
    run = run_holding(adapter) if adapter else None
    config = following_run(run, config, is_same_run=True)
    if run:
        given = {key for key in config.model_fields_set if getattr(config, key)}
        inherited = {key: value for key, value in image_keys(run.keys()).items() if key not in given}
        config = config.model_copy(update=inherited)
    problems, config = read_held_out(config)

    from grpokit.runs.trained_model import load_sampler_for, was_chosen_on, with_weights  # this loads torch

    config = with_weights(config, adapter, "--adapter")
    sampler, config = load_sampler_for(problems, config, samples_much=config.data_kind not in ("pairs", "text"))
    from grpokit.evaluation.held_out import ordinary_results, score_rows, usable_rows  # after Unsloth, if it is used

    usable = usable_rows(sampler, problems, config)
    rows_to_score = usable[: options.limit]
    note(f"Scoring {len(rows_to_score):,} held-out problems...")
    scores = score_rows(sampler, rows_to_score, config)
    scores |= {"left_out": len(problems) - len(usable), "ordinary": ordinary_results(sampler, config)}
    if run and was_chosen_on(run, scores):
        scores["chosen_on_these_problems"] = True
    scores["waived"] = list(run.record().get("waived", ())) if run else []
    if not is_main_rank():
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    write_json(out, scores)
    rows = [(" ".join(label.split()), *texts) for label, texts in measures(scores).items()]
    headers = [f"{scores['n']:,} problems", "", "95% interval"]
    print(printable(tabulate(rows, headers, "plain", disable_numparse=True)))
    is_greedy = scores["measure"] == "accuracy" and not config.eval_samples
    hint = " For pass@k and the majority vote, pass --eval_samples 8." if is_greedy else ""
    note(f"Wrote {out}.{hint}")

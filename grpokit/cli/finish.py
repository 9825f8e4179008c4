"""End a stopped run where it is, with a verdict and an adapter. It takes no further step."""

import math

from grpokit.cli.project import add_run_argument
from grpokit.config.command_line import Parser
from grpokit.console import world_size
from grpokit.errors import InputError
from grpokit.runs.opening import open_run
from grpokit.user_code import import_script


def main(arguments: list[str]) -> None:
    parser = Parser("finish", __doc__)
    add_run_argument(parser, "a stopped run's output_dir")
    parser.add_argument("--save_path", metavar="DIR", help="where the adapter goes. Default: adapter/ in RUN")
    parser.add_argument("--accept_changed_rewards", action="store_true", help="although a reward's code has changed")
    options = parser.parse_args(arguments)
    run, stored = open_run(options.run, options.trust_remote_code, runs_tools=True)
    if run.path.resolve() != options.run.resolve():
        raise InputError(f"{options.run} is only a part of a run. Name the run itself, {run.path}.")
    if not run.has_progress():
        raise InputError(f"The run in {run.path} has taken no step, so there is nothing to finish. Train it first.")

    # The run may have had other hardware, and its folder may be someone else's, so it names no place to write to.
    ranks = run.record().get("ranks", 1)
    keys: dict[str, object] = {
        "output_dir": str(run.path),
        "save_path": options.save_path or str(run.path / "adapter"),
        "accept_changed_rewards": options.accept_changed_rewards,
        "report_to": [],
        "gradient_accumulation_steps": math.ceil(stored.gradient_accumulation_steps * ranks / world_size()),
    }
    if world_size() == 1:
        keys |= {"sharding": "ddp", "offload": False}
    config = stored.model_copy(update=keys)
    import_script(f"train_{config.recipe}").main(config.with_keys(_is_finishing=True))

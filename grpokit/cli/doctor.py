"""Show what this machine would use, and prove it with two steps on a tiny random model. It needs no network.
Config keys try other choices, as in --load_in_4bit or --rollout_engine native.
"""

import tempfile
from pathlib import Path

from grpokit.cli.project import parse_with_keys
from grpokit.config.command_line import Parser
from grpokit.config.reading import read_config
from grpokit.console import printable
from grpokit.errors import InputError, first_line
from grpokit.user_code import import_script


def main(arguments: list[str]) -> None:
    cls, options = parse_with_keys(Parser("doctor", __doc__), arguments)
    overrides = options.overrides

    from grpokit.checks.machine import describe_choices, describe_machine, trial_keys  # these load torch
    from grpokit.models.libraries import import_backend
    from grpokit.models.plan import make_plan

    with tempfile.TemporaryDirectory() as folder:
        keys = trial_keys(Path(folder))
        refused = sorted(overrides.keys() & {*keys, "recipe", "save_path"})
        if options.config:
            refused.append("config")
        if refused:
            raise InputError(
                f"--{refused[0]}: grpokit doctor brings its own tiny run. To try yours, use grpokit check --sample 2."
            )
        recipe = import_script("train_grpo").ModelTrainer(read_config(cls, None, keys | overrides))
        facts = describe_machine() | {"keys": " ".join(arguments) or "the defaults"}
        table: list[str] = []
        try:
            plan = make_plan(recipe.config)
            facts["auto"] = " ".join([f"{describe_choices(vars(plan))}.", *plan.notes])
            import_backend(recipe.config, plan)

            from grpokit.checks.doctor_steps import proofs_table, take_steps  # after Unsloth

            proofs = recipe.plan.proofs
            try:
                facts["two steps"] = take_steps(recipe)
            finally:
                table = ["", proofs_table(proofs)]
        except BaseException as error:
            facts["two steps"] = f"FAILED: {first_line(error)}"
            raise
        finally:
            lines = (f"{name + ':':11}{text}" for name, text in facts.items())
            print(printable("\n".join(["Paste this into a bug report:", "```", *lines, *table, "```"])))

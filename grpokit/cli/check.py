"""usage: grpokit check --config FILE [--json] [--sample N] [--key value ...]

Find what would spoil a run, with no weights loaded. The exit status is 2 if something would.

  --json      print one JSON object instead of words
  --sample N  also load the model, and take one trial step on N rows
"""

import sys

from grpokit.checks.wording import describe
from grpokit.cli.project import import_script, show_help, take_count
from grpokit.config.reading import parse_flags, read_config
from grpokit.console import print_json, printable
from grpokit.data.dataset import split_dataset, to_problems


def main(arguments: list[str]) -> None:
    show_help(arguments, __doc__)
    cls = import_script("conf_train").Config
    path, overrides = parse_flags(cls, [argument for argument in arguments if argument != "--json"])
    groups = take_count(overrides, "sample")
    config = read_config(cls, path, overrides)
    recipe_class = import_script(f"train_{config.recipe}").ModelTrainer
    recipe = recipe_class(config)
    config = recipe.config
    rewards = recipe.load_rewards()
    dataset, held_out = split_dataset(recipe.load_data(config.train_data_path), config)
    train = to_problems(dataset)

    # These load torch, so they come after everything that can fail at once.
    from grpokit.models.libraries import quieten, set_up

    prepare = set_up if groups else quieten  # only a trial needs Unsloth, which is slow to import
    prepare(config)
    from grpokit.checks.survey import survey
    from grpokit.checks.trial import trial
    from grpokit.models.plan import make_plan

    recipe.plan = make_plan(config)  # without importing Unsloth
    recipe.trl_config()
    facts, findings = survey(config, recipe.plan, rewards, train, held_out)
    if groups:
        facts["sample"], found = trial(recipe_class, config, dataset, groups, facts["batch"])
        findings += found

    ok = all(finding.level != "error" for finding in findings)
    if "--json" in arguments:
        print_json(
            {"format_version": 1, "ok": ok, "findings": [finding._asdict() for finding in findings]} | facts, indent=1
        )
    else:
        print(printable(describe(facts, findings)))
    if not ok:
        sys.exit(2)

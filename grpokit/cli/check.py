"""Find what would spoil a run, with no weights loaded. The exit status is 2 if something would."""

import sys

from grpokit.checks.describe import describe
from grpokit.cli.project import parse_with_keys
from grpokit.config.command_line import Parser, count
from grpokit.config.reading import read_config
from grpokit.config.shared_config import SharedConfig
from grpokit.console import print_json, printable
from grpokit.data.dataset import to_problems
from grpokit.unset_keys import resolve
from grpokit.user_code import import_script


def main(arguments: list[str]) -> None:
    parser = Parser("check", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of words")
    parser.add_argument("--full", action="store_true", help="add the reward audit, and the config as resolved")
    parser.add_argument("--sample", metavar="N", type=count, help="also load the model, and take one step on N rows")
    cls, options = parse_with_keys(parser, arguments)
    config = read_config(cls, options.config, options.overrides)
    groups = options.sample
    recipe_class = import_script(f"train_{config.recipe}").ModelTrainer
    recipe = recipe_class(config)
    rewards = recipe.load_rewards()

    def import_libraries(config: SharedConfig) -> None:
        """Load torch, after everything that can fail at once. Only a trial needs Unsloth, which is slow to import."""
        from grpokit.models.libraries import quieten, set_up

        if groups:
            set_up(config)
        else:
            quieten(config)

    config, dataset, held_out = resolve(recipe.config, recipe.load_data(config.train_data_path), import_libraries)
    recipe.config = config
    train = to_problems(dataset)
    from grpokit.checks.advice import advise, foreseen_warm_start
    from grpokit.checks.survey import survey
    from grpokit.checks.trial import trial
    from grpokit.models.plan import make_plan
    from grpokit.scoring.scorer import Scorer

    recipe.plan = make_plan(config)  # without importing Unsloth
    weights = getattr(recipe.trl_config(), "reward_weights", config.reward_weights)
    facts, findings = survey(config, recipe.plan, rewards, weights, train, held_out)
    findings += advise(config, [*train, *held_out])
    if not any(finding.is_error for finding in findings):
        facts["warm_start"] = foreseen_warm_start(config, Scorer(rewards, weights), train)
    if groups:
        facts["sample"], found = trial(recipe_class, config, dataset, groups, facts["batch"])
        findings += found

    ok = not any(finding.is_error for finding in findings)
    if options.json:
        listed = [
            {"name": finding.name, "level": finding.level, "message": finding.message, "waived": finding.is_waived}
            for finding in findings
        ]
        print_json({"format_version": 1, "ok": ok, "findings": listed} | facts, indent=1)
    else:
        print(printable(describe(facts, findings, options.full)))
    if not ok:
        sys.exit(2)

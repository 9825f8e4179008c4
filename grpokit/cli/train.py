"""usage: grpokit train --config FILE [--key value ...]

Train as `python train_grpo.py` does. A train_grpo.py, conf_train.py or rewards/ in the working directory
is preferred to the installed one.
"""

from grpokit.cli.project import import_script, show_help
from grpokit.config.reading import read_command_line


def main(arguments: list[str]) -> None:
    show_help(arguments, __doc__)
    config = read_command_line(import_script("conf_train").Config, arguments)
    import_script(f"train_{config.recipe}").main(config)

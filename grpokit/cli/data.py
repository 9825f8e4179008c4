"""usage: grpokit data FILE [--config F] [--key value ...]

Print each row as training will read it, one JSON object a line. FILE may be a folder or a hub name too.
"""

from grpokit.cli.project import file_and_config
from grpokit.console import print_json
from grpokit.data.problems import read_problems


def main(arguments: list[str]) -> None:
    file, config = file_and_config(arguments, __doc__)
    for problem in read_problems(file, config):
        print_json({"question": problem["question"], "answer": problem["answer"]} | problem)

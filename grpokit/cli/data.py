"""Print each row as training will read it, one JSON object a line. FILE may be a folder or a hub name too.
For the rows of another recipe than GRPO, pass its config, or for example --recipe sft.
"""

from grpokit.cli.project import file_and_config
from grpokit.config.command_line import Parser
from grpokit.console import print_json
from grpokit.data.splits import read_rows


def main(arguments: list[str]) -> None:
    file, config = file_and_config(Parser("data", __doc__), arguments)
    for row in read_rows(file, config):
        if config.data_kind == "text":
            print_json({"text": row["text"]})
        else:
            print_json({"question": None, "answer": None} | row)

"""Train as `python train_grpo.py` does, or as the file of the config's `recipe` does. A recipe, conf_train.py or
rewards/ in the working directory is preferred to the installed one.
"""

import os
import sys

from grpokit.cli.project import parse_with_keys
from grpokit.config.command_line import Parser, count
from grpokit.config.reading import read_config
from grpokit.errors import InputError
from grpokit.user_code import import_script


def main(arguments: list[str]) -> None:
    parser = Parser("train", __doc__)
    parser.add_argument("--nproc", metavar="N", type=count, help="start N processes with torchrun, one for each GPU")
    cls, options = parse_with_keys(parser, arguments)
    if not arguments:
        raise InputError("No config was given. Write --config FILE, for example --config configs/demo.yaml.")
    config = read_config(cls, options.config, options.overrides)
    processes = options.nproc
    if processes and "LOCAL_RANK" not in os.environ:  # under torchrun, this same command runs on each rank
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        os.execv(sys.executable, [sys.executable, "-m", *torchrun, "-m", "--", "grpokit", "train", *arguments])
    import_script(f"train_{config.recipe}").main(config)

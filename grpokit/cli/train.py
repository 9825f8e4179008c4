"""usage: grpokit train --config FILE [--nproc N] [--key value ...]

Train as `python train_grpo.py` does, or as the file of the config's `recipe` does. A recipe, conf_train.py or
rewards/ in the working directory is preferred to the installed one.

  --nproc N  start N processes on this machine with torchrun, one for each GPU
"""

import os
import sys

from grpokit.cli.project import import_script, show_help, take_count
from grpokit.config.reading import parse_flags, read_config
from grpokit.errors import InputError


def main(arguments: list[str]) -> None:
    show_help(arguments, __doc__)
    if not arguments:
        raise InputError("No config was given. Write --config FILE, for example --config configs/demo.yaml.")
    cls = import_script("conf_train").Config
    path, overrides = parse_flags(cls, arguments, valued=("nproc",))
    processes = take_count(overrides, "nproc")
    config = read_config(cls, path, overrides)
    if processes and "LOCAL_RANK" not in os.environ:  # under torchrun, this same command runs on each rank
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        os.execv(sys.executable, [sys.executable, "-m", *torchrun, "-m", "--", "grpokit", "train", *arguments])
    import_script(f"train_{config.recipe}").main(config)

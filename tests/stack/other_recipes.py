"""Run recipes on Unsloth, which takes long to import, in one process."""

import json
import os
import sys
from importlib import import_module

from conf_train import load_config

if __name__ == "__main__":
    os.environ.update(UNSLOTH_COMPILE_DISABLE="1", TORCHDYNAMO_DISABLE="1", UNSLOTH_DISABLE_STATISTICS="1")
    configs = [load_config(**keys) for keys in json.loads(sys.argv[1])]
    import_module("grpokit").set_up(configs[0])
    for config in configs:
        import_module(f"train_{config.recipe}").main(config)

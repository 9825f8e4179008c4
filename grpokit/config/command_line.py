"""Read a command's arguments, among which any config key may be given."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn, get_args

from grpokit.config.reading import C, all_fields, class_for, read_config, read_values, recipe_classes, untyped_keys
from grpokit.config.shared_config import SharedConfig
from grpokit.config.value_types import Keys
from grpokit.config.yaml_file import parse_yaml
from grpokit.errors import InputError

# The keys that most users need, which the help shows first.
COMMON_KEYS = """model_name train_data_path eval_data_path eval_fraction output_dir overwrite question_column
answer_column system_prompt reward_funcs max_minutes max_steps learning_rate num_generations
per_device_train_batch_size max_completion_length load_in_4bit lora_rank use_vllm seed""".split()


def describe_fields(cls: type[Keys], keys: Iterable[str] | None = None) -> Iterator[str]:
    """Yield the help for these keys, or for all."""
    for key in cls.model_fields if keys is None else keys:
        field = cls.model_fields[key]
        default = "required" if field.is_required() else f"default {field.default!r}"
        yield f"  --{key}  ({default})\n      {field.description}"


class Parser(argparse.ArgumentParser):
    """A parser of a command's arguments, which reports a fault in them as any other bad input."""

    def __init__(self, command: str | None = None, description: str | None = None) -> None:
        super().__init__(command and f"grpokit {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_with_keys(self, cls: type[SharedConfig], arguments: Sequence[str]) -> argparse.Namespace:
        """Read the command's own options, `--config FILE`, and any `--key value`, which go into `overrides`."""
        self.add_argument("--config", metavar="FILE", help="a YAML file. Any of its keys can be given as --key value")
        for flag in re.findall(r"(?m)^--[\w-]+", "\n".join(each.partition("\n")[0] for each in arguments)):
            field = all_fields(cls).get(key := flag[2:].replace("-", "_"))
            nargs = "?" if not field or bool in (field.annotation, *get_args(field.annotation)) else None
            with suppress(argparse.ArgumentError):  # it is one of the command's own, or has come up before
                self.add_argument(flag, dest=f"--{key}", nargs=nargs, const=nargs and "true", help=argparse.SUPPRESS)
        if {"-h", "--help"} & set(arguments):
            self._print_keys(cls, [each for each in arguments if each not in ("-h", "--help")])
        options = self.parse_args(arguments)
        given = {flag[2:]: text for flag, text in vars(options).items() if flag.startswith("--") and text is not None}
        options.overrides = {key: _flag_value(cls, key, text) for key, text in given.items()}
        return options

    def _print_keys(self, cls: type[SharedConfig], arguments: list[str]) -> NoReturn:
        """Print the help, with the keys of the recipe that the arguments or their config name."""
        with suppress(InputError):
            options = vars(self.parse_known_args(arguments)[0])
            recipe = {"recipe": options["--recipe"]} if "--recipe" in options else {}
            cls = class_for(cls, *read_values(cls, options["config"], recipe))
        common = [key for key in COMMON_KEYS if key in cls.model_fields]
        others = [key for key in cls.model_fields if key not in common]
        print(f"{self.format_help()}\ncommon keys (write a list as a,b and a mapping as '{{a: 1}}'):")
        print(*describe_fields(cls, common), "\nother keys:", *describe_fields(cls, others), sep="\n")
        print(f"\nFor another recipe's, add --recipe {'|'.join(recipe_classes(cls))}.")
        sys.exit(0)


def _flag_value(cls: type[SharedConfig], key: str, text: str) -> object:
    if text.startswith(("[", "{")) and key not in ("system_prompt", "question_template"):
        return parse_yaml(f"{key}: {text}", f"--{key}", untyped_keys(cls))[key][0]
    return None if text == "null" else text


def count(text: str) -> int:
    """Read the value of an option that takes a number of at least 1."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("it takes a number of at least 1")
    return int(text)


def read_command_line(cls: type[C], arguments: Sequence[str] | None = None) -> C:
    """Read `--config F` and overrides, by default from `sys.argv`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        raise InputError("No config was given. Write --config FILE, for example --config configs/demo.yaml.")
    options = Parser().parse_with_keys(cls, arguments)
    return read_config(cls, options.config, options.overrides)

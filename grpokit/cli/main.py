"""The `grpokit` command."""

import os
import sys
from importlib import import_module

from grpokit.errors import InputError, exit_on_error, suggest

COMMANDS = {
    "init": "write editable recipes, rewards, configs and data into a folder",
    "check": "find what would spoil a run, before any weights load",
    "doctor": "show what this machine would use, and prove it with two steps",
    "train": "train from a config",
    "finish": "end a stopped run where it is, with a verdict and an adapter",
    "eval": "score a model on held-out problems",
    "compare": "compare two evaluation files, or several runs, and give a verdict",
    "report": "write a run's report.html",
    "predict": "write a file's rows with the trained model's answers added",
    "export": "write a merged model or a GGUF file, for other programs",
    "chat": "try a trained model",
    "serve": "serve a finished run, or hold a model for the Tinker SDK",
    "data": "print each row of a file as training will read it",
    "score": "run the rewards on a file of completions",
}
USAGE = "usage: grpokit COMMAND [--help]\n\n" + "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with exit_on_error():
        if command in ("-h", "--help"):
            print(USAGE)
        elif command not in COMMANDS:
            raise InputError(f"There is no command {command}.{suggest(command, COMMANDS)} See grpokit --help.")
        else:
            if command in ("finish", "eval", "predict", "chat", "export", "serve"):
                import_module("grpokit.cli.project").refuse_code_of_a_run(rest)
            try:
                import_module(f"grpokit.cli.{command}").main(rest)
            except BrokenPipeError:  # as in `grpokit data FILE | head`
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""Write editable recipes, rewards, tools, configs and data into a folder."""

import shlex
import shutil
from pathlib import Path

from grpokit.config.command_line import Parser
from grpokit.console import note
from grpokit.errors import InputError, first_line
from grpokit.user_code import INSTALLED


def _starter_files() -> dict[Path, Path]:
    """Map each file's path in a new project to its source. In a wheel, configs, examples and data are in starter/."""
    starter = INSTALLED / "grpokit" / "starter"
    bundled = starter if starter.is_dir() else INSTALLED
    patterns = {
        "auto_rules.py": INSTALLED,
        "conf_train.py": INSTALLED,
        "train_*.py": INSTALLED,
        "rewards/*.py": INSTALLED,
        "tools/*.py": INSTALLED,
        "configs/*.yaml": bundled,
        "examples/*.*": bundled,
        "examples/sql/*.*": bundled,
        "data/*.py": bundled,
        "data/*.jsonl": bundled,
    }
    return {path.relative_to(root): path for pattern, root in patterns.items() for path in sorted(root.glob(pattern))}


def main(arguments: list[str]) -> None:
    parser = Parser("init", __doc__)
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if missing; files that exist are kept")
    folder = parser.parse_args(arguments).folder
    try:
        for name, source in _starter_files().items():
            if (folder / name).exists():
                note(f"Kept your {folder / name}.")
            else:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name)
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({first_line(error)}). Choose another folder.") from None
    if (folder / "rewards.py").exists():
        note("Your rewards.py is untouched. Name its functions in reward_funcs as rewards.py:function.")
    print(f"cd {shlex.quote(str(folder))} && grpokit train --config configs/demo.yaml")

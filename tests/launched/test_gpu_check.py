"""`make test-gpu`, small, on a CPU."""

import os
import subprocess
import sys

import pytest

from tests.tiny import ROOT


def results(*arguments, **environment):
    command = [sys.executable, "-m", "tests.gpu", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {
        row[1]: row[2:4]
        for row in (
            [cell.strip() for cell in line.split("|")] for line in done.stdout.partition("---|\n")[2].splitlines()
        )
    }


@pytest.mark.parametrize(
    "names",
    [
        ["engines", "packed gradient", "fused head", "GRPO"],
        pytest.param(["speed", "PPO, 4-bit"], marks=pytest.mark.slow),
        pytest.param(["auto", "agent", "images"], marks=pytest.mark.slow),
    ],
)
def test_it_runs_what_a_cpu_can_and_lists_the_rest(names):
    found = results(*names, "two GPUs, FSDP2", HF_HUB_OFFLINE="1")
    assert [name for name, (result, _) in found.items() if result == "passed"] == names
    assert found["two GPUs, FSDP2"] == ["skipped", "it needs 2 GPUs"]


def test_the_arithmetic_is_checked_on_a_bare_pytorch_image(tmp_path):
    missing = ["trl", "datasets", "pydantic", "bitsandbytes", "deepspeed", "math_verify", "gguf"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    found = results("engines", "GRPO", PYTHONPATH=str(tmp_path))
    assert (found["engines"][0], found["GRPO"]) == ("passed", ["skipped", "trl, datasets, pydantic not installed"])

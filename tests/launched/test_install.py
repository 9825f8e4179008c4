"""Install the package outside the checkout, on the packages that this environment already has."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.tiny import ROOT, read_lines

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "grpokit"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".?[!i]*", ".git", "outputs", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_and_then_train_beside_a_rewards_py_of_the_users_own(source, repository, keys, tmp_path):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    site, project = tmp_path / "site", tmp_path / "project"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    project.mkdir()
    (project / "rewards.py").write_text(
        "import grpokit\n"
        f"assert grpokit.__file__.startswith({str(site)!r})\n"
        "def mine(completion_ids, **kwargs): return [ids[0] / 384 for ids in completion_ids]\n"
    )

    def grpokit(*arguments):
        env = os.environ | {"PYTHONPATH": f"{project}:{site}"}
        subprocess.run([site / "bin/grpokit", *arguments], cwd=project, env=env, check=True)

    (project / "c.jsonl").write_text('{"completion": "1", "answer": 1}')
    grpokit("score", "c.jsonl")  # the user's rewards.py hides the installed rewards/ from `import`
    grpokit("init", ".")
    (project / "rewards/added.py").write_text(
        "def added_reward_func(completions, **kwargs): return [7] * len(completions)"
    )
    for name, old, new in [
        ("rewards/correctness.py", "else 0.0 for", "else -3.0 for"),
        ("train_grpo.py", "beta=config.beta", "beta=0.1"),
    ]:
        (project / name).write_text((project / name).read_text().replace(old, new))
    config = keys(
        train_data_path="data/train.jsonl", reward_funcs=["rewards.py:mine", "added_reward_func", "int_reward_func"]
    )
    (project / "tiny.yaml").write_text(yaml.safe_dump(config))
    grpokit("train", "--config", "tiny.yaml")

    metrics = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (metrics["rewards/added_reward_func/mean"], metrics["rewards/int_reward_func/mean"]) == (7, -3)
    assert metrics["rewards/mine/std"] > 0
    assert metrics["kl"] > 0
    assert (project / "configs/demo.yaml").is_file()

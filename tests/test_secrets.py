"""No secret reaches a run folder, and a run folder runs no code."""

import io
import json
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from conf_train import load_config
from grpokit import InputError
from grpokit.cli.main import main
from grpokit.config.named_code import check_options
from tests import toy_rewards
from tests.tiny import TRUST

SECRET = "q7-made-up-for-a-test"


def paid(completion_ids, trainer_state, api_key, login="", bonus=0):
    assert (api_key, bonus) == (SECRET, 2)
    if trainer_state.global_step == 1:
        raise PermissionError("refused for k9-also-made-up")
    return toy_rewards.checksum(completion_ids)


@pytest.mark.parametrize("written", [SECRET, "${MINE}"])
def test_no_secret_reaches_the_run_folder(train, refusal, monkeypatch, tmp_path, written):
    monkeypatch.setenv("MINE", SECRET), monkeypatch.setenv("BONUS", "2"), monkeypatch.setenv("RATE", "0.02")
    options = {"api_key": written, "login": f"https://me:{written}@host.test", "bonus": "${BONUS}"}
    keys = {"reward_funcs": [paid], "reward_options": {"paid": options}, "trl_options": {"hub_token": written}}
    assert "k9-also-made-up" in refusal(train, **keys, learning_rate="${RATE}")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"made-up" not in stored
    assert b"The reward paid raised PermissionError" in stored
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert config["reward_options"]["paid"]["api_key"] == written.replace(SECRET, "${API_KEY}")
    assert config["learning_rate"] == "${RATE}"
    monkeypatch.setenv("RATE", "0.03")
    assert "learning_rate was 0.02" in refusal(train, **keys, learning_rate="${RATE}")


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(InputError, match="--model_name: model_name needs the environment variable NO_SUCH"):
        load_config(model_name="${NO_SUCH}/model", train_data_path="d")


@given(st.text("${}AB_ x", max_size=12))
def test_a_prompt_with_dollars_and_braces_stays_as_it_is(text):
    assert load_config(model_name="m", train_data_path="d", system_prompt=f"Pay {text}").system_prompt == f"Pay {text}"


MARKS = "open(__file__ + '.ran', 'w')\n"
TOOL = 'def own(x: int):\n    """Add.\n\n    Args:\n        x: It.\n    """\n'


@pytest.fixture
def foreign(train, tmp_path, monkeypatch):
    """Return a function that puts keys into the config of a run whose folder holds code."""
    run = Path(shutil.move(train(eval_fraction=0.02, max_steps=1), tmp_path / "theirs"))
    (run / "code.py").write_text(f"{MARKS}{TOOL}def score(completions): return [1.0] * len(completions)")
    monkeypatch.chdir(tmp_path)
    stored = yaml.safe_load((run / "config.yaml").read_text())
    return lambda **keys: (run / "config.yaml").write_text(yaml.safe_dump(stored | keys))


def test_a_run_folders_code_runs_only_if_the_user_says_so(foreign, refusal, monkeypatch):
    evaluate = ["eval", "--config", "theirs/config.yaml", "--adapter", "theirs", "--out", "s.json", "--overwrite"]
    monkeypatch.setattr("sys.stdin", io.StringIO())
    foreign(reward_funcs=["theirs/code.py:score"])
    for command in (evaluate, ["chat", "theirs"], ["export", "theirs", "--out", "model"]):
        main(command)  # none of them needs the reward
    foreign(tools=["theirs/code.py:own"])
    assert TRUST in refusal(main, ["chat", "theirs"])
    judge = {"rubric": "-", "judge_model": "-", "base_url": "http://127.0.0.1:9", "api_key_variable": "HOME"}
    foreign(
        eval_metric="judge_reward_func", reward_funcs=["judge_reward_func"], reward_options={"judge_reward_func": judge}
    )
    assert "gives judge_reward_func an address" in refusal(main, evaluate)
    foreign(eval_metric="theirs/code.py:score", reward_funcs=["int_reward_func"], trust_remote_code=True)
    assert TRUST in refusal(main, evaluate)
    assert not Path("theirs/code.py.ran").exists()
    main([*evaluate, TRUST])
    assert json.loads(Path("s.json").read_text())["score"] == 1

    shutil.copy("theirs/code.py", "theirs/conf_train.py")
    monkeypatch.chdir("theirs")
    assert "belongs to a run, and holds conf_train.py" in refusal(main, ["chat", "."])


def test_a_run_folder_cannot_allow_a_models_code_or_read_a_variable(foreign, tiny_model, refusal, monkeypatch):
    model = Path(shutil.copytree(tiny_model, "theirs/base"))
    (model / "own.py").write_text("raise SystemError")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    foreign(model_name=str(model), trust_remote_code=True)
    assert "its own Python code" in refusal(main, ["eval", "--config", "theirs/config.yaml", "--out", "s.json"])
    monkeypatch.setenv("MINE", SECRET)
    foreign(system_prompt="${MINE}")
    main(["export", "theirs", "--out", "model"])
    assert SECRET not in Path("model/README.md").read_text()


@pytest.mark.parametrize(("key", "name"), [("tools", "calculator"), ("reward_funcs", "own_reward_func")])
def test_finding_a_name_runs_no_file_that_does_not_define_it(train, tmp_path, monkeypatch, key, name):
    monkeypatch.chdir(tmp_path)
    for folder in map(Path, ("tools", "rewards")):
        folder.mkdir()
        (folder / "cleanup.py").write_text(f"{MARKS}from tools.arithmetic import calculator")
        (folder / "broken.py").write_text("def (")
    Path("rewards/own.py").write_text("def own_reward_func(completions): return [0.0] * len(completions)")
    train(**{key: [name]}, max_steps=1, max_turns=1)
    assert not list(tmp_path.rglob("*.ran"))


@pytest.mark.parametrize("variable", ["no_such", "NO_SUCH"])
def test_an_unset_variable_in_a_stored_option_never_reaches_a_reward(variable):
    with pytest.raises(InputError, match=f"needs the environment variable {variable}"):
        check_options(load_config(model_name="m", train_data_path="d"), "paid", {"keys": [f"${{{variable}}}"]})

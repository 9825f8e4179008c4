import json
import re

import pytest
import yaml
from transformers import SchedulerType

from conf_train import load_config
from grpokit.checks.data_checks import check_rewards
from grpokit.checks.grader_check import check_grader
from grpokit.cli.main import main
from grpokit.data.mixing import weighted_indices
from grpokit.errors import InputError
from grpokit.scoring.rewards import Reward
from tests.tiny import ROOT, write_lines
from train_grpo import ModelTrainer

DEFAULTS = [f"{name}_reward_func" for name in ("xmlcount", "soft_format", "strict_format", "int", "correctness")]
REWARDS = r"""
import re
def texts(completions): return [c[0]["content"] for c in completions]
def one_line(completions, **kwargs):
    return [0.5 * bool(re.match(r"<reasoning>\n.*?\n</reasoning>", text)) for text in texts(completions)]
def one_line_inline(completions, **kwargs):
    return [0.5 * bool(re.match(r"<reasoning>.*?</reasoning>\s*<answer>", text)) for text in texts(completions)]
def mention(completions, answer, **kwargs): return [2.0 * (a in text) for text, a in zip(texts(completions), answer)]
def last_answer(completions, answer, **kwargs):
    return [2.0 * (re.findall(r"\d+", "0 " + t.split(">\n")[-1])[-1] == a) for t, a in zip(texts(completions), answer)]
def any_answer(completions, answer):
    return [2.0 * (a in t.partition("<answer>")[2].split()) for t, a in zip(texts(completions), answer)]
def constant(completions, **kwargs): return [1.0] * len(completions)
def longer(completions, **kwargs): return [min(len(text), 400) / 1e4 for text in texts(completions)]
def hashes(completions, answer, **kwargs):
    return [float(t.count("####") == 1 and t.endswith("#### " + a)) for t, a in zip(texts(completions), answer)]
def never(completions, **kwargs): return [None] * len(completions)
def broken(completions, **kwargs): return kwargs["no_such_column"]
def one_number(completions): return 1.0
def rhymes(completions, word): return [w and float(w in text) for text, w in zip(texts(completions), word)]
def broken_rhymes(completions, word): return [w and 1 / 0 for w in word]
class Game:
    def reset(self, secret, **row): pass
    def respond(self, text): return "No."
    def get_reward(self): return 0.0
class Silent(Game):
    def get_reward(self): pass
class Mistyped(Game):
    def get_reward(self): return self.wonn
class Gym(Game):
    def respond(self, text): return "No.", 0.0, False
"""


@pytest.fixture
def check(tiny_model, tmp_path, capsys):
    """Run `grpokit check --json`, and return its report with the messages by level."""
    (tmp_path / "mine.py").write_text(REWARDS)

    def run(*flags, rewards=DEFAULTS, **keys):
        files = {
            "train_data_path": str(ROOT / "data/test.jsonl"),
            "output_dir": str(tmp_path / "run"),
            "eval_fraction": 0.1,
        }
        funcs = [name if name.endswith("_func") else f"{tmp_path}/mine.py:{name}" for name in rewards]
        config = {"model_name": tiny_model, "backend": "transformers", "reward_funcs": funcs} | files | keys
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        try:
            main(["check", "--config", str(tmp_path / "c.yaml"), "--json", *flags])
            status = 0
        except SystemExit as stop:
            status = stop.code
        report = json.loads(capsys.readouterr().out)
        for level in ("error", "warning"):
            report[level] = " ".join(finding["message"] for finding in report["findings"] if finding["level"] == level)
        assert status == (2 if report["error"] else 0)
        assert not (tmp_path / "run").exists()
        return report

    return run


def test_the_demo_passes(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(ROOT)
    main(["check", "--config", "configs/demo.yaml", "--output_dir", str(tmp_path)])
    words = capsys.readouterr().out
    assert "134,515,008 parameters, and 4,884,480 to train" in words
    assert "<|im_start|>assistant" in words
    assert words.startswith("Nothing found would spoil this run.\n")
    assert len(words.splitlines()) <= 40


@pytest.mark.parametrize("keys", [{}, {"reasoning_tag": "think", "answer_tag": "boxed"}])
def test_the_default_rewards_pass_the_audit(check, keys):
    report = check(**keys)
    assert not report["findings"]
    totals = {kind: row["total"] for kind, row in report["audit"].items()}
    assert (totals["right"] - totals["wrong"], totals["empty"]) == (2, 0)
    assert report["batch"] == {"ranks": 1, "completions_per_step": 64, "prompts_per_step": 8, "steps": 60}


@pytest.mark.parametrize(
    ("rewards", "level", "message"),
    [
        (["one_line", "correctness_reward_func"], "error", "several lines earns less from one_line"),
        (["one_line_inline", "correctness_reward_func"], "error", "several lines earns less from one_line_inline"),
        ([*DEFAULTS[:4], "mention"], "error", "whose reasoning mentions the right one"),
        (["last_answer"], "warning", "A hedged answer earns more"),
        (["any_answer"], "error", "a hedged answer"),
        (["constant"], "error", "a wrong answer; "),
        (DEFAULTS[:4], "error", "a wrong answer; "),
        (["broken"], "error", "broken raised KeyError"),
        ([*DEFAULTS, "constant"], "warning", "constant is constant"),
        ([*DEFAULTS, "longer"], "warning", "A padded completion earns more"),
        (["never"], "error", "Every reward returns None for a right answer"),
        (["hashes"], "warning", "look for the answer in #### x"),
    ],
)
def test_the_audit_catches_bad_rewards(check, rewards, level, message):
    report = check(rewards=rewards)
    assert message in report[level]
    assert bool(report["error"]) == (level == "error")


def test_the_audit_judges_the_weighted_total(check):
    assert "a wrong answer" in check(reward_weights=[1, 1, 1, 1, 0])["error"]


def test_a_recipe_with_fewer_rewards_than_weights_is_refused_before_the_model_loads(tiny_model, tmp_path):
    class Fewer(ModelTrainer):
        def load_rewards(self):
            return super().load_rewards()[:2]

    keys = {"model_name": tiny_model, "train_data_path": ROOT / "data/test.jsonl", "output_dir": tmp_path / "run"}
    recipe = Fewer(load_config(**keys, backend="transformers", reward_weights=[1] * 5))
    with pytest.raises(InputError, match="5 values for the 2 rewards"):
        recipe.check(recipe.load_data(keys["train_data_path"]))


def test_leaks_lengths_and_memory(check):
    leaked = check(eval_fraction=0, eval_data_path=str(ROOT / "data/test.jsonl"))
    assert "200 of 200 held-out problems overlap" in leaked["error"]
    assert "Raise max_prompt_length" in check(max_prompt_length=20)["error"]
    assert "every completion would be cut off" in check(max_completion_length=8)["error"]
    assert (
        "GB of memory"
        in check(per_device_train_batch_size=10**6, max_tokens_per_pass=10**9, num_generations=10**6)["error"]
    )


def test_a_sample_shows_a_model_that_never_produces_the_format(check):
    report = check("--sample", "3", max_completion_length=64, warm_start=False)
    assert "never produced the format. Give the rows a right reply" in report["warning"]
    assert (report["sample"]["groups"], report["sample"]["format_rate"]) == (3, 0)
    assert report["sample"]["estimated_minutes"] > 0


def test_it_shows_the_gold_answers_that_the_grader_cannot_judge():
    golds = ["18", "1.7e4", r"\frac{M}{m}", "Paris", "4:30", r"5 \text{ m}^2", "B", r"\oint_{C} \frac{", "0 x + 1"]
    problems = [{"question": f"Q{n}", "answer": gold} for n, gold in enumerate(golds)]
    (finding,) = check_grader(load_config(model_name="m", train_data_path="d"), problems)
    assert "for 2 of 9" in finding.message
    assert re.search(r"oint.* it refuses .*Q7", finding.message)
    assert re.search(r"it pays '0 X \+ 1'.*Q8", finding.message)


@pytest.mark.parametrize("name", [each.value for each in SchedulerType])
def test_a_schedule_is_refused_before_any_weights_load_or_else_trains(keys, train, name):
    try:
        ModelTrainer(load_config(**keys(lr_scheduler_type=name))).trl_config()
    except InputError:
        assert name not in ("cosine", "linear", "constant")
    else:
        assert name != "cosine_with_min_lr"
        train(lr_scheduler_type=name, max_steps=2, max_completion_length=1)


def test_rewards_are_tried_on_the_rows_with_no_gold_answer_too(check, tmp_path):
    poems = write_lines(tmp_path / "poems.jsonl", [{"question": f"Poem {n}?", "word": "step"} for n in range(12)])
    sums = str(ROOT / "data/test.jsonl")
    report = check(rewards=["correctness_reward_func", "rhymes"], train_data_path=[sums, poems])
    assert report["audit"]["filler, no gold answer"]["rhymes"] == 1
    assert "constant" not in report["warning"]
    report = check(rewards=["correctness_reward_func", "broken_rhymes"], train_data_path=[sums, poems])
    assert "ZeroDivisionError" in report["error"]


def test_a_weight_that_takes_no_row_is_refused():
    config = load_config(model_name="m", train_data_path=["a", {"path": "b", "name": "b", "weight": 0.01}])
    with pytest.raises(InputError, match="takes none of the rows of b"):
        weighted_indices(["a", "b", "b"], config)


def test_the_metric_is_tried(check, tmp_path):
    assert "one_number returned a float" in check(eval_metric=f"{tmp_path}/mine.py:one_number")["error"]
    rows = [{"question": "Sum?", "answer": "3"}, {"question": "Poem?", "word": "step"}]
    keys = {"eval_data_path": write_lines(tmp_path / "mixed.jsonl", rows), "eval_fraction": None}
    assert not check(eval_metric=f"{tmp_path}/mine.py:rhymes", **keys)["error"]


@pytest.fixture
def check_game(check, tmp_path):
    def run(name="Game", held_out=range(20, 24), rewards=(), **keys):
        for key, secrets in {"train_data_path": range(20), "eval_data_path": held_out}.items():
            rows = [{"question": "Guess.", "secret": secret, "id": f"{key}{secret}"} for secret in secrets]
            keys[key] = write_lines(tmp_path / f"{key}.jsonl", rows)
        return check(rewards=rewards, environment=f"{tmp_path}/mine.py:{name}", eval_fraction=None, **keys)

    return run


def test_a_games_problems_differ_in_their_secrets(check_game):
    report = check_game()
    assert (report["error"], report["data"]["duplicates"]) == ("", 0)
    assert "get_reward" not in report["warning"]
    assert "2 of 4 held-out problems overlap" in check_game(held_out=range(18, 22))["error"]


@pytest.mark.parametrize(
    ("name", "level", "message"),
    [
        ("Silent", "warning", "Silent.get_reward returns None"),
        ("Mistyped", "error", "Mistyped.get_reward raised"),
        ("Gym", "error", "Gym.respond returned a tuple"),
    ],
)
def test_an_episode_is_played(check_game, name, level, message):
    assert message in check_game(name)[level]


def test_a_reward_that_cannot_work_ahead_is_refused():
    config = load_config(model_name="m", train_data_path="d", max_staleness=1)
    with pytest.raises(InputError, match="peeks takes environments"):
        check_rewards(config, [Reward("peeks", lambda environments: [0])], [{"prompt": "Q"}], [])

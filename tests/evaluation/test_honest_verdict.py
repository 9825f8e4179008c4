"""The verdict holds a model against guessing, and says what it lost."""

import json
import random

import pytest

from benchmarks.verdicts import label_files, labelled_verdicts
from conf_train import load_config
from grpokit import InputError
from grpokit.answers.format import AnswerFormat
from grpokit.data.retain import retain_rows
from grpokit.engines.interface import Completion
from grpokit.evaluation.comparison import compare
from grpokit.evaluation.retention import is_answered
from grpokit.evaluation.verdict_text import explain
from grpokit.rollout.sampler import Sampler
from tests.tiny import ROOT, colour_keys, make_tokenizer, read_lines, write_lines

GOLDS = ["fraud" if n < 7 else "fine" for n in range(116)]


def test_one_answer_to_everything_is_no_better_than_guessing():
    found = compare(*label_files(GOLDS, ["fraud"] * 116, ["fine"] * 116))
    assert found["verdict"] == "no_better_than_guessing"
    assert 'but always answering "fine" gets 94.0%' in found["sentence"]
    assert "where the right answer is fraud, from 100.0% to 0.0% (7 problems)" in found["sentence"]
    assert found["guessing"]["commonest_share"] == 1


def test_a_label_that_is_lost_makes_a_gain_mixed():
    golds = [("a", "b", "c", "rare")[n % 3 if n >= 10 else 3] for n in range(100)]
    found = compare(*label_files(golds, ["rare"] * 100, [gold.replace("rare", "a") for gold in golds]))
    assert found["verdict"] == "mixed"


def test_in_simulation_a_drift_to_the_commonest_label_is_not_better_and_a_gain_of_ten_points_is():
    assert labelled_verdicts([0.8, 0.2], None, 200)["better"] <= 0.01
    assert labelled_verdicts([0.8, 0.2], 0.1, 100)["better"] >= 0.8
    # This holds for these 100 seeded trials, and guards against a fall. Over 1,000 trials the share is 76%.
    assert labelled_verdicts([0.6, 0.3, 0.1], 0.1, 100)["better"] >= 0.8


@pytest.fixture
def scripted(monkeypatch):
    """Have the untouched model reply with one function of its prompt, and the trained one with another."""
    tokenizer = make_tokenizer()

    def script(before, after):
        def generate(self, prompts, sampling):
            is_trained = any(value.any() for name, value in self.model.named_parameters() if "lora_B" in name)
            replies = ((after if is_trained else before)(tokenizer.decode(ids)) for ids in prompts)
            return [Completion([*tokenizer.encode(reply), 2]) for reply in replies]

        monkeypatch.setattr(Sampler, "_generate", generate)

    return script


def colour_in(prompt):
    asked = prompt.rpartition("user:")[2]
    return "blue" if "sky" in asked else "green" if "grass" in asked else "red"


def verdict_of(train, tmp_path, **more):
    keys = colour_keys(tmp_path) | {"system_prompt": AnswerFormat().instruction, "max_completion_length": 48}
    run = train(**keys | {"max_steps": 1, "validation_rows": 0} | more)
    return compare(*(json.loads((run / f"eval_{when}.json").read_text()) for when in ("before", "after")))


def test_a_base_that_answers_in_prose_is_right_and_its_loss_is_counted(train, tmp_path, scripted):
    rng = random.Random(0)
    scripted(
        lambda prompt: f"The colour is {colour_in(prompt)}.",
        lambda _: AnswerFormat().write("", rng.choice(["blue", "green", "red"])),
    )
    found = verdict_of(train, tmp_path)
    assert (found["verdict"], found["lenient_accuracy"]["before"]) == ("worse", 1)
    assert found["newly_wrong"] == round(found["n"] * (1 - found["lenient_accuracy"]["after"])) > 0


def test_a_model_that_no_longer_answers_ordinary_questions_is_mixed(train, tmp_path, scripted):
    known = {
        row["question"]: row["words"][0] for row in retain_rows(load_config(model_name="-", train_data_path="-"))[1]
    }
    scripted(
        lambda prompt: next((word for question, word in known.items() if question in prompt), "blue"),
        lambda prompt: AnswerFormat().write("", colour_in(prompt)),
    )
    found = verdict_of(train, tmp_path)
    assert found["verdict"] == "mixed"
    assert "It no longer answers 48 of the 48 ordinary questions" in found["sentence"]
    assert "no longer answers 48" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("changed", "verdict"), [("I would say: {}", "better"), ("blue", "mixed")])
def test_on_the_users_own_prompts_a_reply_must_say_much_the_same(train, tmp_path, scripted, changed, verdict):
    (file := tmp_path / "own.txt").write_text("\n".join(f"Tell me of day {n}" for n in range(20)))
    story = "it rained all day and we stayed in"
    scripted(
        lambda prompt: story if "Tell me" in prompt else "blue",
        lambda prompt: changed.format(story) if "Tell me" in prompt else colour_in(prompt),
    )
    found = verdict_of(train, tmp_path, retain_data_path=str(file))
    assert (found["verdict"], found["ordinary"]["before"]) == (verdict, 10)


def test_no_prompt_that_measures_the_loss_is_trained_on(tmp_path):
    own = write_lines(tmp_path / "own.jsonl", [{"prompt": f"Tell me of day {n % 9}"} for n in range(20)])
    for path in (None, own):
        sides = retain_rows(load_config(model_name="-", train_data_path="-", retain_data_path=path))
        trained, measured = ({row["question"] for row in rows} for rows in sides)
        assert min(len(trained), len(measured)) > 3
        assert not trained & measured
    with pytest.raises(InputError, match="at least 8"):
        retain_rows(load_config(model_name="-", train_data_path="-", retain_data_path=[{"prompt": "Hi"}]))


@pytest.mark.parametrize(
    ("reply", "expected"), [("It is Paris.", True), ("<answer>Paris</answer>", False), ("comparison", False)]
)
def test_an_ordinary_question_is_answered_by_its_word_and_not_in_markup(reply, expected):
    assert is_answered(reply, ["paris"], AnswerFormat()) == expected


def test_where_the_first_replies_could_not_be_read_the_verdict_claims_no_rise():
    before, after = label_files(golds := ["a", "b", "c"] * 20, ["?"] * 60, golds)
    before["problems"] = [each | {"is_read": False} for each in before["problems"]]
    sentence = compare(before, after)["sentence"]
    assert "most of its replies had no answer that could be read" in sentence
    assert "0.0%" not in sentence.replace("100.0%", "")


def test_a_metric_is_held_against_the_models_commonest_reply(train, tmp_path, scripted):
    rows = [{"question": f"Case {n}", "truth": gold} for n, gold in enumerate(GOLDS * 2)]
    rng = random.Random(0)
    scripted(lambda _: rng.choice(["fraud", "unsure"]), lambda _: "fine")

    def same(completions, truth, **_):
        return [float(each[-1]["content"] == gold) for each, gold in zip(completions, truth, strict=True)]

    def differs(completions, **_):  # so that the step changes the weights
        return [n % 2 for n in range(len(completions))]

    keys = {"reward_funcs": [same, differs], "eval_metric": same, "system_prompt": "Say.", "warm_start": False}
    found = verdict_of(train, tmp_path, train_data_path=rows, max_steps=3, **keys)
    assert (found["verdict"], found["guessing"]["constant_answer"]) == ("no_better_than_guessing", "fine")


def test_held_out_rows_that_are_too_long_are_counted_everywhere(train, tmp_path, capsys):
    rows = read_lines(ROOT / "data/train.jsonl")[:6]
    rows[0]["question"] *= 9
    run = train(eval_data_path=write_lines(tmp_path / "held.jsonl", rows), max_prompt_length=150, max_steps=1)
    assert json.loads((run / "run.json").read_text())["held_out"] == {"scored": 5, "left_out": 1}
    for text in (capsys.readouterr().out, (run / "report.html").read_text()):
        assert "1 more held-out rows were left out" in text


def test_a_file_with_no_ordinary_replies_says_that_the_loss_is_not_known():
    assert "is not known" in " ".join(explain(compare(*label_files(GOLDS, GOLDS, GOLDS))))

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rewards
from train_grpo import ModelTrainer

PERFECT = "<reasoning>\nOne.\n\nTwo.\n</reasoning>\n<answer>\n-1,200\n</answer>"
FORMAT_REWARDS = ["xmlcount", "soft_format", "strict_format", "int"]


def paid(completion, gold="-1200", **options):
    values = [getattr(rewards, f"{name}_reward_func")([completion], **options)[0] for name in FORMAT_REWARDS]
    return [*values, *rewards.correctness_reward_func(["?"], [completion], [gold], **options)]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (PERFECT, [0.5, 0.5, 0.5, 0.5, 2]),
        (PERFECT + "\n", [0.5, 0.5, 0.5, 0.5, 2]),
        (PERFECT.replace("\n", "\r\n"), [0.5, 0.5, 0.5, 0.5, 2]),
        ([{"role": "assistant", "content": PERFECT}], [0.5, 0.5, 0.5, 0.5, 2]),
        (PERFECT + "\nThanks!\n", [0.492, 0.5, 0, 0.5, 2]),
        (PERFECT + "\n" + "x" * 600, [0, 0.5, 0, 0.5, 2]),
        (" <reasoning>a</reasoning>  <answer>-1200.0</answer>", [0, 0.5, 0, 0, 2]),
        (PERFECT.removesuffix("</answer>"), [0.375, 0, 0, 0.5, 2]),
        (PERFECT + "\n<answer>\n7\n</answer>", [0.229, 0.5, 0, 0, 0]),
        ("<answer>\n3\n</answer>\n<reasoning>\na\n</reasoning>", [0.473, 0, 0, 0.5, 0]),
        ("", [0, 0, 0, 0, 0]),
    ],
)
def test_the_default_rewards(completion, expected):
    assert paid(completion) == pytest.approx(expected)


@given(st.text(st.characters(exclude_characters="<")), st.integers(), st.sampled_from(["", "\n"]))
def test_any_reasoning_in_the_layout_earns_full_marks(reasoning, number, ending):
    assert sum(paid(f"<reasoning>\n{reasoning}\n</reasoning>\n<answer>\n{number}\n</answer>{ending}", number)) == 4


@given(st.lists(st.sampled_from(["<reasoning>", "</reasoning>", "<answer>", "</answer>", "\n", " ", "7"])).map("".join))
def test_rewards_stay_in_range_and_strict_implies_the_others(text):
    xmlcount, soft, strict, *_ = paid(text)
    assert 0 <= xmlcount <= 0.5
    assert strict <= min(soft, xmlcount)


def test_every_gsm8k_answer_earns_full_marks_and_none_when_off_by_one(shared):
    rows = [json.loads(line) for name in ("train", "test") for line in (shared / f"data/gsm8k/{name}.jsonl").open()]
    assert len(rows) == 8792
    for row in rows:
        solution, _, gold = row["answer"].rpartition("\n#### ")
        layout = f"<reasoning>\n{solution}\n</reasoning>\n<answer>\n", "\n</answer>"
        assert sum(paid(gold.join(layout), row["answer"])) == 4, row
        for wrong in (int(gold.replace(",", "")) + step for step in (-1, 1)):
            assert rewards.correctness_reward_func(["?"], [str(wrong).join(layout)], [row["answer"]]) == [0], row


def test_the_tags_can_be_changed():
    assert sum(paid("<think>\na\n</think>\n<final>\n5\n</final>", 5, reasoning_tag="think", answer_tag="final")) == 4
    assert paid("<think>\na\n</think>\n\\boxed{5}", 5, reasoning_tag="think", answer_tag="boxed") == [
        0.25,
        0.5,
        0.5,
        0.5,
        2,
    ]


def test_the_other_built_in_rewards():
    assert rewards.think_format_reward_func(["<think>a\nb</think> c", "<think>a</think>", "c <think>a</think> c"]) == [
        0.5,
        0,
        0,
    ]
    assert rewards.boxed_format_reward_func(
        ["\\boxed{\\frac{1}{2}}", "\\boxed{}", "\\boxed{1}\\boxed{2}", "\\boxed{1"]
    ) == [0.5, 0, 0, 0]
    assert rewards.choice_reward_func(["<answer>(B)", "<answer>A or B", "<answer>4"], ["B", "B", "4"]) == [2, 0, None]
    assert rewards.overlong_reward_func([[0] * n for n in (10, 80, 90, 100)], 100) == pytest.approx([0, 0, -0.5, -1])
    assert rewards.repetition_reward_func(["a b c d", "a b a b a", ""], ngram_size=2) == [0, -0.5, 0]


def test_the_recipes_static_methods_are_these_functions():
    names = ["extract_xml_answer", "count_xml", *(f"{name}_reward_func" for name in [*FORMAT_REWARDS, "correctness"])]
    assert [getattr(ModelTrainer, name) for name in names] == [getattr(rewards, name) for name in names]
    assert ModelTrainer.extract_xml_answer(PERFECT) == "-1,200"

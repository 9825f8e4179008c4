"""No stage learns from a reply without working, where the answer has to be worked out."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf_train import load_config
from grpokit import InputError
from grpokit.answers.format import AnswerFormat
from grpokit.cli.main import main
from grpokit.data.splits import read_rows
from grpokit.engines.interface import Completion
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.working import shows_working
from grpokit.training.stages.calculations import calculation, have_calculations
from grpokit.training.stages.gold_columns import find_reasoning
from grpokit.training.stages.replies import in_format
from tests.tiny import make_tokenizer, read_lines, write_lines

LAYOUT = AnswerFormat()
KEYS = {"system_prompt": LAYOUT.instruction, "reward_funcs": ["correctness_reward_func"], "max_completion_length": 80}


def warm_start_of(run):
    return json.loads((run / "run.json").read_text())["auto"]["warm_start"]


def taught(run):
    return [text for _, text in json.loads((run / "warm_start/replies.json").read_text())["taught"]]


@pytest.fixture
def scripted(monkeypatch):
    """Have the model give these replies in turn, each with the last number of its question for {}."""
    tokenizer = make_tokenizer()

    def script(*replies):
        def generate(self, prompts, sampling=None):
            numbers = [tokenizer.decode(ids).rpartition("#")[2].partition("<")[0] for ids in prompts]
            texts = [replies[n % len(replies)].replace("{}", number) for n, number in enumerate(numbers)]
            return [Completion([*tokenizer.encode(text), 2]) for text in texts]

        monkeypatch.setattr(Sampler, "generate", generate)

    return script


@pytest.fixture
def riddles(tmp_path):
    return write_lines(tmp_path / "riddles.jsonl", [{"question": f"Riddle #{n}", "answer": n} for n in range(50, 90)])


def test_a_model_that_is_never_right_is_taught_no_bare_number(train, riddles, capsys):
    assert warm_start_of(train(**KEYS | {"max_completion_length": 40}, train_data_path=riddles))["steps"] == 0
    assert "Bare answers would teach the model not to reason" in capsys.readouterr().err


def test_its_own_right_replies_are_taught_with_their_working_and_its_bare_ones_are_not(train, riddles, scripted):
    scripted("It is {}.", "I add them all up and get {}.", "No idea at all, I am sorry.", "Perhaps it is one of 3.")
    replies = taught(train(**KEYS, train_data_path=riddles))
    assert len(replies) == 32
    assert all(LAYOUT.matches(reply) and "I add them all up" in reply for reply in replies)


def test_word_problems_are_taught_with_their_calculations(train, tmp_path):
    rows = [{"question": f"Ann has {7 * n} figs and buys {n + 30}.", "answer": 8 * n + 30} for n in range(1, 40)]
    run = train(**KEYS | {"max_completion_length": 40}, train_data_path=write_lines(tmp_path / "sums.jsonl", rows))
    assert LAYOUT.write("7 + 31 = 38.", "38") in taught(run)


@pytest.mark.parametrize(("more", "is_last"), [({}, True), ({"require_working": False}, False)])
def test_in_grpo_a_right_reply_without_working_counts_below_a_wrong_one_with_some(
    train, riddles, scripted, more, is_last
):
    scripted(*(LAYOUT.write(working, answer) for answer in ("{}", "1") for working in ("", "2 + 3 = 5")))
    run = train(**KEYS, **more, train_data_path=riddles, warm_start=False, max_steps=1, validation_rows=0)
    bare, right, _, wrong = (row["advantage"] for row in read_lines(run / "samples.jsonl")[:4])
    assert (right > 0, bare < wrong) == (True, is_last)


def test_a_group_with_no_working_at_all_teaches_nothing(train, riddles, scripted):
    scripted(LAYOUT.write("", "{}"), LAYOUT.write("...", "1"))
    run = train(**KEYS, train_data_path=riddles, warm_start=False, max_steps=1, validation_rows=0)
    assert {row["advantage"] for row in read_lines(run / "samples.jsonl")} == {0}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<reasoning>2 + 3 = 5</reasoning><answer>5</answer>", True),
        ("<think>她先有两个，再加三个</think><answer>5</answer>", True),
        ("<reasoning>\n...\n</reasoning><answer>5 is what I think it is</answer>", False),
        ("The final answer is 5.", False),
    ],
)
def test_what_counts_as_working(reply, expected):
    assert shows_working(reply, LAYOUT) == expected


def reasoning_of(rows, **keys):
    config = load_config(model_name="-", train_data_path=rows, **keys)
    return find_reasoning(read_rows(rows, config), config)


def test_a_column_is_reasoning_only_if_it_leads_to_the_answer_or_is_named():
    def rows(text, answers=(4, 5, 6)):
        return [{"question": f"Q{n}", "answer": a, "solution": text.format(a)} for n, a in enumerate(answers * 4)]

    notes = rows("Phoned the customer about {}, who was happy.", ("billing", "delivery"))
    assert reasoning_of(rows("Two and two make {}.")) == reasoning_of(rows("先算二加二，得到{}")) == "solution"
    assert reasoning_of([{"question": "Q", "answer": "2 + 2 = <<2+2=4>>4.\n#### 4"}]) == "data_answer"
    assert reasoning_of(rows("See the notes on page 12 of the book.")) is reasoning_of(notes) is None
    assert reasoning_of(notes, reasoning_column="solution") == "solution"
    with pytest.raises(InputError, match="Did you mean solution"):
        reasoning_of(notes, reasoning_column="solutoin")


def test_check_shows_the_column_and_a_taught_reply(tiny_model, colours, tmp_path, capsys):
    flags = [
        "--model_name",
        tiny_model,
        "--train_data_path",
        colours["train_data_path"],
        "--output_dir",
        tmp_path / "run",
    ]
    main(["check", *map(str, flags)])
    said = capsys.readouterr().out
    assert "from the column answer, such as:\n    | <reasoning>\n    | \n    | </reasoning>\n    | <answer>" in said


@given(st.lists(st.integers(1, 999), min_size=2, max_size=4), st.integers(0, 2000))
def test_every_line_of_a_calculation_is_true_and_the_last_gives_the_answer(numbers, answer):
    for gold in (answer, numbers[0] + numbers[1]):
        lines = calculation({"question": " and ".join(map(str, numbers)), "answer": gold}).splitlines()
        for left, sign, right, _, result in (line.rstrip(".").split() for line in lines):
            a, b = Decimal(left), Decimal(right)
            assert {"+": a + b, "-": a - b, "*": a * b, "/": b and a / b}[sign] == Decimal(result)
        assert lines[-1].endswith(f"= {gold}.") if lines else gold == answer


def test_calculations_are_found_for_short_word_problems_and_not_for_long_ones(shared):
    def rows(name):
        return read_rows(path := str(shared / "data" / name), load_config(model_name="-", train_data_path=path))

    assert (have_calculations(rows("svamp/SVAMP.json")), have_calculations(rows("gsm8k/test.jsonl"))) == (True, False)


@pytest.mark.parametrize(
    ("text", "tag", "expected"),
    [
        ("Two and two make 4.\n#### 4", "reasoning", LAYOUT.write("Two and two make 4.", "4")),
        ("<think>\nAdd.\n</think>\nIt is 4.", "think", "<think>\nAdd.\n</think>\n<answer>\n4\n</answer>"),
        ("<think>Add.</think>So 4.", "why", "<think>Add.</think>\n\n<why>\nSo 4.\n</why>\n<answer>\n4\n</answer>"),
        ("<why>Add.<answer>4", "why", "<why>\nAdd.\n</why>\n<answer>\n4\n</answer>"),
    ],
)
def test_a_right_reply_keeps_its_reasoning_in_the_format(text, tag, expected):
    assert in_format(text, "4", AnswerFormat(tag)) == expected

"""Rows as public data sets publish them."""

import json

import pytest

from conf_train import load_config
from grpokit import AnswerFormat, InputError
from grpokit.data.problems import read_problems
from grpokit.data.splits import read_rows
from tests.tiny import write_lines


@pytest.fixture
def read(tmp_path):
    def read_rows(rows, **keys):
        file = write_lines(tmp_path / "rows.jsonl", rows)
        return read_problems(file, load_config(model_name="m", train_data_path=file, **keys))

    return read_rows


def test_shared_cases(shared, read):
    for case in map(json.loads, (shared / "cases/layouts.jsonl").read_text().splitlines()):
        assert read([case["row"]], **case["keys"])[0]["answer"] == case["answer"], case


@pytest.mark.parametrize(
    "options",
    [
        ["3", "8"],
        ["A)3", "B)8"],
        ["(a) 3", "(b) 8"],
        {"A": "3", "B": "8", "C": None},
        {"text": ["3", "8"], "label": ["A", "B"]},
        [{"label": "A", "text": "3"}, {"label": "B", "text": "8"}],
    ],
)
def test_every_layout_of_options_gives_one_question(read, options):
    for answer in ("B", 1):
        (problem,) = read([{"question": "Even?", "options": options, "answer": answer}])
        assert (problem["question"], problem["answer"]) == ("Even?\nA. 3\nB. 8", "B")


@pytest.mark.parametrize(
    ("answers", "keys", "golds", "said"),
    [
        ([2, 0], {}, ["C", "A"], "from 0"),
        (["2", "0"], {}, ["C", "A"], "from 0"),
        ([1, 3], {}, ["A", "C"], "from 1"),
        ([2, 9], {}, ["2", "9"], "itself"),
        (["2", "2"], {}, ["2", "2"], "itself"),
        ([2, 2], {"choice_answer": "index_from_1"}, ["B", "B"], ""),
    ],
)
def test_what_a_number_means_is_decided_for_the_whole_file(read, capsys, answers, keys, golds, said):
    rows = [{"question": "Which?", "choices": ["2", "7", "9"], "answer": answer} for answer in answers]
    assert [problem["answer"] for problem in read(rows, **keys)] == golds
    assert said in capsys.readouterr().err


def test_it_asks_where_the_file_leaves_that_open_and_names_a_row_that_fits_nothing(read):
    row = {"question": "Which?", "choices": ["2", "7", "9"], "answer": 2}
    with pytest.raises(InputError, match="Set choice_answer to index or index_from_1 or text"):
        read([row])
    with pytest.raises(InputError, match="line 3: the answer 5 is not a place"):
        read([row | {"answer": answer} for answer in (0, 1, 5)])


def test_a_template_reads_nested_values_and_leaves_latex_alone(read):
    row = {"nums": [4, 5], "meta": {"goals": [9]}, "question": "unused"}
    keys = {"answer_column": "meta.goals.0"}
    (problem,) = read([row], question_template=r"Make {meta.goals.0} from {nums} in \boxed{} or {{x}}.", **keys)
    assert problem["question"] == r"Make 9 from [4, 5] in \boxed{} or {x}."
    assert (problem["answer"], problem["nums"]) == ("9", [4, 5])
    with pytest.raises(InputError, match=r"line 1: question_template names num, .*nums"):
        read([row], question_template="{num}", **keys)


def test_other_recipes_take_dotted_paths_too(tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", [{"page": {"body": "Some text."}}])
    config = load_config(model_name="m", train_data_path=file, recipe="pretrain", text_column="page.body")
    assert [row["text"] for row in read_rows(file, config)] == ["Some text."]


def test_a_solution_with_two_boxes_is_refused(read):
    solutions = [r"\boxed{1}, so \boxed{1}", r"\boxed{2} or \boxed{-2}"]
    with pytest.raises(InputError, match="line 2: the solution holds several different boxes"):
        read([{"problem": "x?", "solution": solution} for solution in solutions])


@pytest.mark.parametrize(
    ("asked", "keys", "added"),
    [
        ("2+5?", {}, [AnswerFormat().instruction]),
        ("2+5? Use <reasoning> and <answer>.", {}, []),
        ("2+5?", {"reward_funcs": [lambda completions: [0]]}, []),
        ("2+5?", {"system_prompt": "Be brief."}, ["Be brief."]),
        ("2+5?", {"keep_prompts": True}, []),
    ],
)
def test_ready_messages_are_told_the_format_that_they_are_scored_on(read, asked, keys, added):
    (row,) = read([{"prompt": [{"role": "user", "content": asked}], "answer": 7}], **keys)
    assert [turn["content"] for turn in row["prompt"]] == [*added, asked]

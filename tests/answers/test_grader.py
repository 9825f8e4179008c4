import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpokit import AnswerFormat, is_correct
from grpokit.answers import latex
from grpokit.answers.gold import gold_answer
from grpokit.answers.grader import is_leniently_correct


def tagged(answer):
    return AnswerFormat().write("Some reasoning.", str(answer))


@pytest.mark.parametrize("file", ["answers.jsonl", "science_answers.jsonl"])
def test_shared_cases(shared, file):
    cases = map(json.loads, (shared / "cases" / file).read_text().splitlines())
    assert [case for case in cases if is_correct(case["completion"], case["answer"]) != case["correct"]] == []


# fmt: off
EQUAL = [
    ("-$5", "-5"), ("$-5", "-5"), ("+5", "5"), ("\\$1,200.50", "1200.5"), ("€18", "18"), ("1 200", "1200"),
    ("1\\,200", "1200"), (".5", "0.5"), ("1e3", "1000"), ("1.5 million", "1500000"), ("1 1/2", "1.5"), ("1½", "1.5"),
    ("-\\dfrac{1}{4}", "-0.25"), ("2\\frac{1}{2}", "5/2"), ("0.25", "25%"), ("25\\%", "0.25"), ("25 percent", "25"),
    ("18 \\text{ kg}", "18"), ("18 cm²", "18"), ("60 km/h", "60"), ("5 kilometres", "5 km"), ("90^\\circ", "90"),
    ("18个", "18"), ("١٨", "18"), ("Answer: **18**", "18"), ("\\(\\boxed{18}\\)", "18"), ("18", "\\boxed{18}"),
    ("Ava has 18 eggs left over.", "18"), ("$18 per day", "18"), ("She's got 18", "18"), ("0.3", 0.1 + 0.2),
    ("0.00001", 1e-5), ("The answer is Paris.", "paris"), ("(B)", "B"), ("B. Paris", "B"), ("yes.", "Yes"),
    ("2^{10}", "1024"), ("\\frac{\\sqrt{2}}{2}", "\\frac{1}{\\sqrt{2}}"), ("(x+1)^2", "x^2+2x+1"), ("2π", "2\\pi"),
    ("\\boxed{\\frac{1}{2}}", "0.5"), ("(1,2)", "(1, 2)"), ("1.2 \\times 10^{3}", "1200"), ("3²", "9"),
    ("$18/hour", "18"), ("18 km / h", "18"), ("18千克", "18"), ("3rd", "3"), ("5m", "5"), ("a 5-year plan", "5"),
]
DIFFERENT = [
    ("not 18", "18"), ("at least 18", "18"), ("maybe 18", "18"), ("18?", "18"), ("17-18", "18"), ("17\n18", "18"),
    ("x = 17 or x = 18", "18"), ("x = 17, x = 18", "18"), ("18 (or 19)", "18"), ("\\pm 18", "18"), ("> 18", "18"),
    ("18 million", "18"), ("18x", "18"), ("18!", "18"), ("18\\pi", "18"), ("\\sqrt{18}", "18"), ("3²", "32"),
    ("negative 18", "18"), ("6 * 3", "18"), ("6 \\times 3", "18"), ("9 + 9", "9"), ("18 g", "18 kg"), ("1,8", "18"),
    ("0/0", "0"), ("0.333", "1/3"), ("Gemini 11", "Apollo 11"), ("Paris or Rome", "Paris"), ("A or B", "A"),
    ("A) one B) two", "A"), ("A, B", "A"), ("2", "2x"), ("2", "2\\pi"), ("x+2", "x+1"), ("(2,1)", "(1,2)"),
    ("\\boxed{17} \\boxed{18}", "18"), ("\\sqrt{2}, \\sqrt{3}", "\\sqrt{3}"), ("18 and nineteen", "18"), ("", ""),
    ("nan", float("nan")), ("None", None), ("10:30", "10"), ("17 19 20 = 18", "18"), ("17; answer = 18", "18"),
    ("2", "2xy"), ("2n", "2"), ("B. and C", "B"), ("18\n200", "18200"),
]
# fmt: on


@pytest.mark.parametrize(("answer", "gold"), EQUAL)
def test_equal_values(answer, gold):
    assert is_correct(tagged(answer), gold)


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_different_values_and_hedges(answer, gold):
    assert not is_correct(tagged(answer), gold)


@given(
    st.integers(-(10**40), 10**40), st.sampled_from(["{}", "{:,}", "${:,}.00", "{} eggs", "x = {}", "\\boxed{{{}}}"])
)
def test_an_integer_equals_itself_however_written_and_never_its_neighbour(number, style):
    assert is_correct(tagged(style.format(number)), number)
    assert not is_correct(tagged(style.format(number + 1)), number)
    assert not is_correct(tagged(f"{number} or {number + 1}"), number)
    assert not is_correct(tagged(number) + tagged(number + 1), number)


@given(st.integers(-9999, 9999), st.sampled_from([2, 4, 5, 8, 20, 125]))
def test_a_fraction_equals_its_decimal(top, bottom):
    assert is_correct(tagged(f"{top}/{bottom}"), str(Decimal(top) / bottom))
    assert is_correct(tagged(Decimal(top) / bottom), f"\\frac{{{top}}}{{{bottom}}}")


def test_integers_beyond_pythons_limit_on_digits():
    gold = "7" * 20_000
    assert is_correct(tagged(f"{gold}.0"), gold)
    assert not is_correct(tagged(gold[:-1] + "8"), gold)


@given(
    st.lists(st.sampled_from([*"0123456789/.,-e%=$ \n{}", "<answer>", "</answer>", "½", "\ud800", "or"])).map("".join)
)
def test_no_text_raises_or_equals_two_values(text):
    assert not (is_correct(text, "7") and is_correct(text, "8"))
    assert is_leniently_correct(text, "7") >= is_correct(text, "7")


def test_lenient_accuracy_needs_no_tags():
    assert is_leniently_correct("She has 6 boxes of 3.\nThat makes 18 eggs.", "18")
    assert is_leniently_correct("She earns \\boxed{18} dollars in 7 days.", "18")
    assert is_leniently_correct("The capital is\nParis.", "Paris")
    assert not is_leniently_correct("From 18 she takes 3, which leaves 15.", "18")


def test_a_mention_of_the_tag_in_the_reasoning_is_no_answer():
    assert is_correct(AnswerFormat().write("I put it in <answer> tags.", "18"), "18")


def test_gold_answers():
    assert gold_answer("So it is 3 + 4.\nThe answer is: 7") == gold_answer("#### Step 2\nSo \\boxed{7}") == "7"
    golds = ["So 6.\n#### 1,200\n", 18.0, "It is $\\boxed{\\frac{1}{2}}$.", tagged(3), ["4"], " ", "####", {}]
    assert list(map(gold_answer, golds)) == ["1,200", "18", "\\frac{1}{2}", "3", "4", "", "", ""]


def test_a_check_that_would_hang_is_stopped_in_any_thread_and_the_next_one_works():
    with ThreadPoolExecutor(2) as threads:
        hard = ["((99^{99})^{9999})^{99999}", "(x+y+z+1)^{999}", "(999!)!"]
        assert not any(threads.map(lambda answer: is_correct(tagged(answer), "\\sqrt{5}"), hard))
        assert threads.submit(is_correct, tagged("\\sqrt{20}/2"), "\\sqrt{5}").result()


def test_an_interrupted_check_leaves_no_stale_reply():
    worker = latex._worker(os.getpid())
    interrupted = mock.Mock(readline=mock.Mock(side_effect=KeyboardInterrupt))
    with mock.patch.object(worker, "stdout", interrupted), pytest.raises(KeyboardInterrupt):
        latex.same_expression("\\sqrt{6}", "\\sqrt{7}")
    assert latex.same_expression("\\sqrt{28}/2", "\\sqrt{7}")


def test_text_is_never_run_as_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in ["__import__('os').mkdir('ran')", "open(chr(120), chr(119))", "\\text{open(chr(120),chr(119))}+1"]:
        assert not is_correct(tagged(code), "x+1")
    assert not os.listdir()
    assert not (Path(__file__).parents[2] / "x").exists()


def test_no_import_counts_against_an_expressions_time():
    program = """
import json, runpy, sys
latex = runpy.run_path(sys.argv[1])
latex["_warm_up"]()
before = set(sys.modules)
verdicts = [latex["_verify"](*pair) for pair in json.loads(sys.argv[2])]
print(verdicts, sorted(set(sys.modules) - before))
"""
    pairs = [("(x+1)^2", "x^2+2x+1"), (r"\sin 2x", r"2\sin x\cos x"), ("x<3", "3>x"), (r"\int_0^2 x dx", "2")]
    command = [sys.executable, "-P", "-c", program, latex.WORKER, json.dumps(pairs)]
    assert subprocess.check_output(command, text=True).strip() == "[True, True, True, True] []"

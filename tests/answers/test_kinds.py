"""Each kind of gold answer has one comparison, which pays no change of meaning."""

import json
import re
import string
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpokit import is_correct
from grpokit.answers.grader import is_leniently_correct
from grpokit.answers.kinds import kind_of
from grpokit.answers.phrases import count_words


def pays(answer, gold, kind=None):
    return is_correct(f"<answer>{answer}</answer>", gold, row={"answer_kind": kind})


# fmt: off
KINDS = {
    "number": ["18", "-0.5", "1,200", "18 kg", "$5", "25%", "3rd", "5 million", "x = 3", "3月"],
    "math": [r"\frac{x}{2}", "x^2+1", "(1, 2)", "R-r", "2x", r"\sqrt{2} \text{ inches}"],
    "choice": ["B", "(c)"],
    "date": ["2021-03-04", "7 January", "May 2013", "03/04/2021", "4:30 pm"],
    "json": ['{"a": 1}', '["a", "b"]'],
    "text": ["18-24", "555-1234", "lost_or_stolen_card", "Apollo 11", "1st Avenue", "A4", "1990s", "1 to 3", "£30m"],
}
EQUAL = [
    ("18–24", "18-24"), ("18 - 24", "18-24"), ("March 4, 2021", "2021-03-04"), ("4th of March 2021", "2021-03-04"),
    ("January 7", "7 January"), ("25/12/2021", "2021-12-25"), ("2021年3月4日", "2021-03-04"),
    ("1st avenue", "1st Avenue"),
    ("Oak Guild", "the Oak Guild"), ("Paris France", "Paris, France"), ("18 apple", "18 apples"),
    ("5,000,000", "5 million"), ('```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}'),
    ('{"a": 1}', {"a": 1}),
]
DIFFERENT = [
    ("19-25", "18-24"), ("-6", "18-24"), ("26-60 years", "25-59 years"), ("2021-04-03", "2021-03-04"),
    ("03/04/2021", "2021-03-04"), ("7", "7 January"), ("7 March", "7"), ("7 January 2020", "7 January"),
    ("3日", "3月"), ("20 Milliarden", "20"), ("C#", "C++"), ("A-", "A+"), ("Vitamin", "Vitamin A"), ("5 apples", "$5"),
    ("20 years", "20%"), ("20th", "20%"), ("18 pears", "18 apples"), ("5 light years", "5 years"), ("A4", "4A"),
    ("B12", "12B"), ("4x3", "3x4"), ("1.3.2", "1.2.3"), ("10:30-11:30", "9:30-10:30"), ("after 1279", "1279"),
    ("£30m", "30"), ("1990s", "1990"), ("a £5 note", "a $5 note"), ('{"a": true}', '{"a": 1}'),
    ('{"a": "1"}', '{"a": 1}'), ('{"a": 2, "a": 1}', '{"a": 1}'), ('["b", "a"]', '["a", "b"]'),
]
# fmt: on


@pytest.mark.parametrize("kind", KINDS)
def test_a_gold_answer_shows_its_kind(kind):
    assert {gold: kind_of(gold) for gold in KINDS[kind]} == dict.fromkeys(KINDS[kind], kind)


@pytest.mark.parametrize(("answer", "gold"), EQUAL)
def test_another_spelling_is_paid(answer, gold):
    assert pays(answer, gold)


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_another_meaning_is_not(answer, gold):
    assert not pays(answer, gold)


def test_the_rows_kind_overrules_what_the_value_shows():
    assert (pays("17 seconds", "17"), pays("17 seconds", "17", "text")) == (True, False)
    assert (pays("Card arrival.", "card_arrival"), pays("Card arrival.", "card_arrival", "label")) == (False, True)
    assert (pays("b, a", [["a", "b"]]), pays("b, a", [["a", "b"]], "set")) == (False, True)
    assert not pays("a", [["a", "b"]], "set")


WORDS = st.sampled_from("oak elm river Avenue Street apples pears years metres miles Millionen 月 日 or not".split())
NUMBERS = st.integers(1, 28).map(str)
MONTHS = st.sampled_from(["January", "March", "May", "December"])
SMALL = st.integers(1, 12).map("{:02}".format)
TEMPLATES = [  # a kind, a layout, and what may stand in each of its gaps
    (None, "{}", [st.integers().map(str)]),
    (None, "{} {}", [NUMBERS, WORDS]),
    (None, "{}{} {}", [st.sampled_from("$£€"), NUMBERS, st.sampled_from(["", "million", "billion"])]),
    (None, "{}-{} {}", [NUMBERS, NUMBERS, WORDS]),
    (None, "{} to {}", [NUMBERS, NUMBERS]),
    (None, "20{}-{}-{}", [SMALL, SMALL, SMALL]),
    (None, "{}/{}/20{}", [SMALL, SMALL, SMALL]),
    (None, "{} {} 19{}", [NUMBERS, MONTHS, SMALL]),
    (None, "{}:{} {}", [SMALL, SMALL, st.sampled_from(["am", "pm"])]),
    (None, "{}{}-{}", [st.sampled_from(["AB", "BA", "Q"]), NUMBERS, NUMBERS]),
    (None, "{}{}^2 + {}", [NUMBERS, st.sampled_from("xyt"), NUMBERS]),
    (None, "{}", [st.sampled_from("ABCDE")]),
    (None, "the {} {} of {}", [WORDS, WORDS, NUMBERS]),
    (None, '{{"{}": [{}, "{}"]}}', [WORDS, NUMBERS, WORDS]),
    ("label", "{}_{}", [WORDS, WORDS]),
    ("set", "billing, {}", [WORDS]),
    ("text", "{} {}", [NUMBERS, WORDS]),
]


@pytest.mark.parametrize(("kind", "layout", "gaps"), TEMPLATES, ids=[layout for _, layout, _ in TEMPLATES])
@given(data=st.data())
def test_changing_a_word_a_digit_or_a_field_is_never_paid(kind, layout, gaps, data):
    parts = [data.draw(gap) for gap in gaps]
    changed, index = list(parts), data.draw(st.integers(0, len(parts) - 1))
    changed[index] = data.draw(gaps[index].filter(lambda part: part != parts[index]))
    gold = layout.format(*parts).strip()
    assert pays(gold, gold, kind)
    assert not pays(layout.format(*changed), gold, kind)


def test_no_two_of_xquads_answers_are_equal_unless_exact_match_says_so(shared):
    def exact(text):  # SQuAD's normalisation
        kept = "".join(char for char in text.lower() if char not in string.punctuation)
        return re.sub(r"\b(a|an|the)\b", " ", kept).split()

    articles = json.loads((shared / "data/xquad/xquad.en.json").read_text())["data"]
    golds = {qa["answers"][0]["text"] for each in articles for part in each["paragraphs"] for qa in part["qas"]}
    pairs = permutations(sorted(gold for gold in golds if re.search(r"\d", gold)), 2)
    assert [pair for pair in pairs if exact(pair[0]) != exact(pair[1]) and pays(*pair, "text")] == []


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("The colour is blue.", True),
        ("<answer>It is BLUE</answer>", True),
        ("<reasoning>It is not red.</reasoning><answer>blue</answer>", True),
        ("It is light blue.", False),
        ("Blue, or red.", False),
        ("It is not blue.", False),
        ("A bluebell.", False),
    ],
)
def test_with_tags_ignored_a_reply_may_name_the_gold_label_and_no_other(reply, is_right):
    labels = ["blue", "red", "light_blue"]
    assert is_leniently_correct(reply, "blue", row={"answer_kind": "label"}, labels=labels) == is_right


def test_with_tags_ignored_a_sentence_may_name_a_span_but_a_passage_may_not():
    assert is_leniently_correct("It was built by the Oak Guild in 1820.", "the Oak Guild")
    assert is_leniently_correct("它是橡树公会建的。", "橡树公会")
    assert not is_leniently_correct("The Oak Guild or the Elm Guild.", "the Oak Guild")
    assert not is_leniently_correct("The mill stands by the brook. " * 8 + "The Oak Guild built it.", "the Oak Guild")


def test_a_box_counts_where_the_rows_own_prompt_asks_for_one():
    reply = r"<think>3 + 4</think> So x is \boxed{7}."
    assert is_correct(reply, "7", row={"question": r"Find x, and put it in \boxed{}."})
    assert not is_correct(reply, "7", row={"question": "Find x."})


def test_words_are_counted_in_chinese_too():
    assert (count_words("Add 1,200 + 3."), count_words("她一共有十八个鸡蛋")) == (4, 5)


@given(st.lists(st.integers(1, 255).map(str), min_size=3, max_size=4, unique=True), st.sampled_from(".:/- "))
def test_groups_of_digits_are_no_sum_or_product_and_keep_their_order(groups, mark):
    gold, swapped = mark.join(groups), mark.join([*groups[:-2], groups[-1], groups[-2]])
    assert (pays(gold, gold), pays(swapped, gold)) == (True, False)

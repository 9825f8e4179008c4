"""Every column is accounted for, and the published layouts read with no key."""

import base64
import io
import json
import re
from collections import Counter

import datasets
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from conf_train import load_config
from grpokit import InputError
from grpokit.cli.main import main
from grpokit.data.splits import read_rows
from tests.tiny import read_lines, write_lines


def read(source, held_out=False, **keys):
    return read_rows(source, load_config(model_name="-", **{"train_data_path": source} | keys), held_out)


def asked(row):
    return " ".join(turn["content"] for turn in row["prompt"])


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("dates-and-ranges", []),
        ("json-answer", []),
        ("number-and-word", []),
        ("span-article", []),
        ("prompt-asks-for-box", []),
        ("multi-label", ["--answer_lists", "set"]),
    ],
)
def test_the_shared_cases_of_grading(shared, capsys, case, flags):
    file = shared / "cases/tasks" / case / "rows.jsonl"
    main(["score", str(file), "--reward_funcs", "correctness_reward_func", *flags])
    paid = [json.loads(line)["correctness_reward_func"] for line in capsys.readouterr().out.splitlines()]
    assert paid == [row.get("right", 2) for row in read_lines(file)]


def test_the_shared_cases_of_reading(shared):
    def case(name, **keys):
        return read(str(shared / "cases/tasks" / name), **keys)

    second = case("half-a-question/train.jsonl")[1]
    assert (second["question"].splitlines()[1:3], second["answer"]) == (["A. sparrow", "B. pear"], "B")
    assert case("half-a-question/pairs.jsonl")[0]["question"] == (
        "sentence1: A grey cat sleeps on sofa 0.\nsentence2: Cat 0 is resting."
    )
    assert case("squad-layout/train.jsonl")[0]["answer"] == "guild G0"
    assert case("typed-value-parts/train.jsonl", recipe="sft")[3]["question"] == "Greet guest 3."
    with pytest.raises(InputError, match="the column videos holds sound or video"):
        case("video-dropped/train.jsonl", recipe="sft")
    with pytest.raises(InputError, match="Set answer_lists to set or any"):
        case("multi-label/train.jsonl")
    assert "a list of some of: billing," in asked(case("multi-label/train.jsonl", answer_lists="set")[0])


def test_whole_published_files_read_with_no_key(shared, capsys):
    spans = read(str(shared / "data/xquad/xquad.en.json"))
    assert (len(spans), set(Counter(row["answer_kind"] for row in spans))) == (1190, {"text", "date"})
    assert all(row["answer"] in row["question"] for row in spans)
    tickets = read(str(shared / "data/banking77/test.csv"))
    assert {row["answer_kind"] for row in tickets} == {"label"}
    read(str(shared / "data/svamp/SVAMP.json"))
    said = capsys.readouterr().err
    assert "labels: auto finds 77" in said
    assert "in the prompt: Body, Question; the answer: Answer; a solution: Equation; tags or ids: ID, Type" in said
    assert "warning" not in said


@pytest.mark.parametrize(
    "options",
    [
        {"option_a": "oak", "option_b": "elm"},
        {"sol1": "oak", "sol2": "elm", "sol3": ""},
        {"answerA": "oak", "answerB": "elm"},
        {"choices": "['oak', 'elm']"},
        {"options": "['oak' 'elm']"},
        {"endings": ["oak", "elm"]},
    ],
)
def test_options_in_any_layout(options):
    (row,) = read([{"question": "Which?", **options, "label": "B"}])
    assert (row["question"], row["answer_kind"]) == ("Which?\nA. oak\nB. elm", "choice")


def test_labels_take_their_names_from_the_file_or_from_a_column(tmp_path):
    names = ["billing", "delivery"]
    rows = [{"text": f"Ticket {n}", "label": n % 2} for n in range(12)]
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    (named := datasets.Dataset.from_list(rows, features)).to_parquet(file := str(tmp_path / "rows.parquet"))
    for source in (file, named, [row | {"label_text": names[row["label"]]} for row in rows]):
        second = read(source)[1]
        assert (second["answer"], second["label"]) == ("delivery", 1)
        assert "one of: billing, delivery." in asked(second)
    assert "one of: 0, 1." in asked(read(rows)[1])


@pytest.mark.parametrize(("label", "message"), [(-1, "every gold answer is -1"), ("pos", "none of its labels")])
def test_held_out_rows_with_hidden_or_other_labels_are_refused(label, message):
    train = [{"text": f"Film {n}", "label": n % 2} for n in range(12)]
    with pytest.raises(InputError, match=message):
        read([{"text": f"Play {n}", "label": label} for n in range(4)], held_out=True, train_data_path=train)


def test_pictures_in_any_column_and_at_numbered_marks(tmp_path, monkeypatch):
    monkeypatch.setattr("grpokit.data.images.cache_folder", lambda: tmp_path / "cache")
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    Image.new("RGB", (8, 8), "red").save(buffer := io.BytesIO(), "PNG")

    def colours(**cells):
        (row,) = read(write_lines(tmp_path / "rows.jsonl", [{"question": "Which?", "answer": "red"} | cells]))
        assert row["prompt"][-1]["content"].count("<image>") == len(row["images"])
        return [Image.open(each).getpixel((0, 0)).index(255) for each in row["images"]]

    assert colours(imgname="red.png") == [0]
    assert colours(images=[{"image": (tmp_path / "blue.png").as_uri()}]) == [2]
    assert colours(image="lost.png", decoded=base64.b64encode(buffer.getvalue()).decode()) == [0]
    assert colours(question="<image 2> or <image 1>?", image_1="red.png", image_2="blue.png", image_3=None) == [2, 0]
    with pytest.raises(InputError, match="the column photo holds pictures"):
        colours(photo="lost.png")


def test_a_row_that_asks_for_a_box_gets_no_contrary_instruction():
    asks, shows = read([{"question": text, "answer": 7} for text in (r"Use \boxed{}.", r"Fill in 3 + \boxed{x} = 10.")])
    assert ("<answer>" in asked(asks), "<answer>" in asked(shows)) == (False, True)


def test_a_leftover_column_may_be_read_by_a_reward_or_ignored(tmp_path):
    rows = [{"question": f"Q{n}", "remark": f"The {'red ' * n}door is shut", "answer": n} for n in range(5)]
    with pytest.raises(InputError, match=r"question_column: \[question, remark\]. Or set ignore_fields: \[remark\]"):
        read(rows)
    assert read(rows, ignore_fields=["remark"])[0]["remark"]
    (file := tmp_path / "own.py").write_text("def own(completions, **columns):\n    return columns['remark']\n")
    assert read(rows, reward_funcs=[f"{file}:own"])[0]["remark"]


NAMES = "question text premise hypothesis sentence1 sentence2 title notes passage body review source dialogue".split()


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True), st.sampled_from(["grpo", "sft"]))
def test_a_marker_in_every_text_column_reaches_the_prompt_or_the_run_stops_with_its_name(names, recipe):
    words = "oak elm ash fir yew box".split()
    rows = [{name: f"We saw {word} marker{name} today" for name in names} | {"answer": 1} for word in words]
    waived = []
    while True:
        try:
            said = asked(read(rows, recipe=recipe, ignore_fields=waived)[0])
            break
        except InputError as error:
            if not (named := re.search(r"the column (\w+) holds sentences", str(error))):
                said = f"marker{' marker'.join(re.findall(r'[a-z12]+', str(error)))} "  # it lists them all, and asks
                break
            waived.append(named[1])
    assert [name for name in names if f"marker{name} " not in said and name not in waived] == []

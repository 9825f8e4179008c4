import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conf_train import load_config
from grpokit import InputError
from grpokit.data import sources
from grpokit.data.dataset import load_dataset
from grpokit.data.problems import read_problems
from grpokit.data.splits import hold_out

PAIRS = [("Zoë has 2, then 3 more. How many?", "5"), ('"Half" of 7; what is it?', "3.5"), ("Name a city.", "Paris")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("question", "answer"), **call_parser):
    text = io.StringIO()
    csv.writer(text, **call_parser).writerows([header, *rows] if header else rows)
    return text.getvalue()


def config(**keys):
    return load_config(model_name="m", train_data_path="d", **keys)


@pytest.fixture
def read(tmp_path):
    def read_file(name, content, **keys):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(tmp_path / name, config(**keys))

    return read_file


def pairs(problems):
    return [(problem["question"], problem["answer"]) for problem in problems]


FILES = {
    "plain.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL.replace("\n", "\n\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.jsonl": JSONL.replace("\n", "\r"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "wide-no-mark.jsonl": JSONL.encode("utf-16-be"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "comment.jsonl": "# Problems\n" + JSONL,
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```",
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "plain.csv": table(),
    "excel.csv": ("sep=;\r\n" + table(delimiter=";")).encode("utf-8-sig"),
    "title.csv": "My problems, 2026\n,\n" + table(header=(" Problem ", "ANSWER")) + ",\n",
    "totals.csv": table() + "Total,8.5\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "appended.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "no-header.csv": table(header=None),
    "quoted.tsv": table(delimiter="\t"),
    "unquoted.tsv": "".join(f"{question}\t{answer}\n" for question, answer in PAIRS),
    "comma-decimals.csv": table(delimiter=";").replace("3.5", "3,5"),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_reads_the_same_however_it_was_saved(read, name):
    assert pairs(read(name, FILES[name])) == PAIRS


def test_parquet_a_folder_and_a_list(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text(table(PAIRS[1:]))
    (tmp_path / "README.md").write_text("Not data.")
    assert pairs(read_problems(tmp_path, config())) == PAIRS
    assert pairs(read_problems([tmp_path / "b.csv", tmp_path / "a.parquet"], config())) == PAIRS[1:] + PAIRS[:1]
    (tmp_path / "train.csv").touch()
    (tmp_path / "test.csv").touch()
    with pytest.raises(InputError, match="several splits"):
        read_problems(tmp_path, config())


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(tmp_path, monkeypatch):
    """The real loader runs, on a local repository that stands in for the hub's."""
    (tmp_path / "test.jsonl").write_text(JSONL)
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: main, data_files: [{split: test, path: test.jsonl}]}\n---"
    )
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *a, **k: real({"o/n": str(tmp_path)}[name], *a, cache_dir=tmp_path / "c", **k),
    )
    assert pairs(hold_out([], config(eval_data_path="o/n", dataset_config="main"))[1]) == PAIRS
    with pytest.raises(InputError, match=r"from the hub failed .*train"):
        read_problems("o/n", config(dataset_config="main"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.text(' ,;|"\n\taé中', max_size=12).map("Q{}?".format), st.integers().map(str)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_round_trips(read, rows, separator, encoding):
    assert pairs(read("t.csv", table(rows, delimiter=separator).encode(encoding))) == rows


def test_the_public_data_sets(shared):
    gsm8k, svamp, mgsm = (
        read_problems(shared / "data" / name, config())
        for name in ("gsm8k/train.jsonl", "svamp/SVAMP.json", "mgsm/mgsm_zh.tsv")
    )
    assert (len(gsm8k), len(svamp), len(mgsm)) == (7473, 1000, 250)
    assert (gsm8k[0]["answer"], mgsm[0]["answer"]) == ("72", "18")
    first = json.loads((shared / "data/svamp/SVAMP.json").read_text())[0]
    assert pairs(svamp[:1]) == [(f"{first['Body']}\n{first['Question']}", str(int(first["Answer"])))]


USER = {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    ("row", "keys", "question"),
    [
        ({"prompt": "Q", "answer": 4}, {}, "Q"),
        ({"Problem": "Q", "solution": "long", "answer": "4"}, {}, "Q"),
        ({"query": "Q", "response": "So \\boxed{4}."}, {}, "Q"),
        ({"instruction": "Add.", "input": "Q", "output": "4"}, {}, "Add.\nQ"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "#### 4"}]}, {}, "Q"),
        ({"messages": [USER, {"role": "assistant", "content": "4"}]}, {}, "Q"),
        ({"question": "Q", "choices": ["3", "4"], "answer": "4"}, {}, "Q\n- 3\n- 4"),
        ({"a": "Q", "b": "R", "c": 4.0}, {"question_column": "b,A", "answer_column": "c"}, "R\nQ"),
    ],
)
def test_the_usual_columns(read, row, keys, question):
    (problem,) = read("d.jsonl", [row], **keys)
    assert (problem["question"], problem["answer"]) == (question, "4")
    assert problem["prompt"] == [{"role": "system", "content": config().system_prompt}, USER | {"content": question}]


def test_options_are_shown_with_their_letters(read):
    listed = read("d.jsonl", [{"question": "Even?", "options": [3, 4], "answer": "B"}])
    assert pairs(listed) == pairs(read("d.csv", "question,A,B,answer\nEven?,3,4,B")) == [("Even?\nA. 3\nB. 4", "B")]


def test_a_known_name_among_the_data_is_no_header(read):
    assert len(read("d.csv", "Two and two?,4\nSpell the word label,label\n")) == 2


def test_a_gold_answer_that_is_a_sentence_is_pointed_out(capsys):
    load_dataset([{"instruction": "Add.", "output": "The sum of one and two is 3."}], config())
    assert "1 gold answers are sentences" in capsys.readouterr().err


def test_examples_come_first_also_in_ready_messages(read):
    examples = [{"question": "E", "reasoning": "R", "answer": 1}]
    built, ready = read("d.jsonl", [{"prompt": "Q", "answer": 1}, {"prompt": [USER], "answer": 1}], examples=examples)
    assert [turn["content"] for turn in built["prompt"][1:]] == [
        "E",
        "<reasoning>\nR\n</reasoning>\n<answer>\n1\n</answer>",
        "Q",
    ]
    assert ready["prompt"] == built["prompt"]


def test_mixed_types_and_missing_columns_load_as_they_are(read, tmp_path):
    read(
        "d.jsonl",
        [{"question": "Q", "answer": 1, "tag": 7, "completion": "c"}, {"question": "R", "answer": "x", "tag": "7"}],
    )
    dataset = load_dataset(tmp_path / "d.jsonl", config())
    assert [(row["answer"], row["tag"], row["data_completion"]) for row in dataset] == [("1", 7, "c"), ("x", "7", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", JSONL + "\n{oops\n", "line 5: not valid JSON"),
        ("d.jsonl", [*ROWS, {"question": "Q", "answer": "so\n#### "}], "line 4: the gold answer is empty"),
        ("d.jsonl", [*ROWS, {"question": " ", "answer": 1}], "line 4: the question is empty"),
        ("d.jsonl", [*ROWS, {"question": "Q"}], "line 4: no column is known to hold the answer"),
        ("d.jsonl", [{"q": "Q", "a": 1, "b": 2}], "The columns are: q, a, b. Set question_column"),
        ("d.jsonl", [{"question": "Q", "text": "T", "answer": 1}], "could be question or text"),
        ("d.jsonl", [{"question": "Q", "choices": ["x", "y"], "answer": "z"}], "Give its letter"),
        ("d.jsonl", [{"question": "Q", "choices": ["1", "2", "3"], "answer": 2}], "Set choice_answer"),
        ("d.csv", "question,answer,source\nQ,1,a\nHow much?,1,200,\n", "line 3: 4 cells for 3 columns"),
        ("d.json", '{"columns": ["question", "answer"], "data": [1, 2]}', "row 1: expected an object"),
        ("d.jsonl", '{"question": "Q", "answer": 1, "answer": 2}', "appears twice"),
        ("d.json", '[\n{"question": "Q", "answer": 1},\n{"question": "Q", "answer": NaN}]', "line 3: the gold answer"),
        ("d.json", json.dumps(ROWS)[:-9], "cut short"),
        ("d.csv", "question,answer\nOne, two?,3\n", "line 2: 3 cells for 2 columns"),
        ("d.csv", 'question,answer\nQ,1\n"Open,2\nQ,3\n', "line 3: .* Close the quote"),
        ("d.csv", "question;answer\nQ;1,200\n", "line 2: .* Set decimal_mark"),
        ("d.csv", "question,answer\nQ,7-\n", "line 2: .* leading minus"),
        ("d.jsonl", "", "holds no problems"),
        ("d.jsonl", JSONL.encode() * 2 + b"\xff\n", "line 7: the byte 0xff is not UTF-8"),
        ("d.xlsx", b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xa4\xd2\xdf", "line 1: the byte 0xa4"),
        ("d.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("d.parquet", "PAR1", "cannot be read as Parquet"),
        pytest.param("d.jsonl", JSONL + '{"a":' * 50_000, "line 4: more than 32 levels", id="deep"),
        pytest.param("d.csv", "question,answer\n" + "x" * (2 << 20), "line 2: longer than the limit", id="long"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_names_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_line_of_json_may_hold_megabytes_of_tests_up_to_its_own_limit(read, monkeypatch):
    text = JSONL + json.dumps({"question": "Q", "answer": 1, "notes": "x" * (2 << 20)})
    assert len(read("d.jsonl", text)) == 4
    monkeypatch.setattr("grpokit.data.json_rows.MAX_JSON_DOCUMENT_CHARS", 1 << 20)
    with pytest.raises(InputError, match="line 4: longer than the limit"):
        read("d.jsonl", text)


def test_a_gzip_bomb_is_refused(read, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="larger than the limit"):
        read("d.jsonl.gz", gzip.compress(b"\n" * (8 << 20)))


def test_skipping_bad_rows_is_counted(read, capsys):
    assert pairs(read("d.jsonl", "{oops\n" + JSONL + '{"question": "Q"}\n', skip_bad_rows=True)) == PAIRS
    assert "Skipped 2 bad rows of 5" in capsys.readouterr().err


def test_the_held_out_split_is_seeded_and_shares_no_question(read):
    problems = read("d.jsonl", [{"question": f"Q{n % 50}", "answer": n} for n in range(100)])
    train, held_out, _ = hold_out(problems, config(eval_fraction=0.2))
    assert 10 <= len(held_out) == 100 - len(train) <= 30
    assert not {p["question"] for p in train} & {p["question"] for p in held_out}
    assert (
        hold_out(problems, config(eval_fraction=0.2))[1]
        == held_out
        != hold_out(problems, config(eval_fraction=0.2, seed=1))[1]
    )


@given(st.sets(st.integers(0, 999), min_size=60), st.sets(st.integers(1000, 1999), min_size=1), st.booleans())
@settings(max_examples=20)
def test_a_problems_side_depends_neither_on_the_other_rows_nor_on_the_prompt(numbers, added, is_prompted):
    def held_out(numbers, **keys):
        split = config(eval_fraction=0.3, **keys)
        rows = read_problems([{"question": f"Q{n}", "answer": n} for n in numbers], split)
        return {int(row["answer"]) for row in hold_out(rows, split)[1]}

    keys = {"system_prompt": "Be brief."} if is_prompted else {}
    assert held_out([*added, *sorted(numbers)], **keys) - added == held_out(numbers)

import pytest

from conf_train import load_config
from grpokit.data.dataset import load_dataset, split_dataset
from grpokit.data.splits import read_held_out
from grpokit.errors import InputError
from tests.tiny import write_lines

# Sorted by label, as published files are, and with two rare labels at the end.
COUNTS = {"billing": 300, "shipping": 80, "fraud": 3, "legal": 2}
ROWS = [{"question": f"{label[::-1]} {n}", "answer": label} for label, count in COUNTS.items() for n in range(count)]


def config_for(tmp_path, **keys):
    path = write_lines(tmp_path / "rows.jsonl", ROWS)
    return load_config(model_name="-", train_data_path=path, output_dir=str(tmp_path / "run"), **keys)


def sides(config):
    train, held_out = split_dataset(load_dataset(config.train_data_path, config), config)
    return list(train), held_out


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_keeps_every_label_and_follows_from_the_seed(tmp_path, seed):
    keys = {"eval_data_path": str(tmp_path / "rows.jsonl"), "max_train_rows": 20, "max_eval_rows": 10}
    train, held_out = sides(config_for(tmp_path, seed=seed, **keys))
    assert (len(train), len(held_out)) == (20, 10)
    assert {row["answer"] for row in train} == {row["answer"] for row in held_out} == set(COUNTS)
    assert sides(config_for(tmp_path, seed=seed, **keys))[0] == train != sides(config_for(tmp_path, seed=9, **keys))[0]
    assert read_held_out(config_for(tmp_path, seed=seed, **keys))[0] == held_out


def test_a_limit_on_the_training_rows_moves_no_row_to_the_other_side(tmp_path):
    assert (
        sides(config_for(tmp_path, eval_fraction=0.3, max_train_rows=20))[1]
        == (sides(config_for(tmp_path, eval_fraction=0.3))[1])
    )


def test_a_limit_that_would_lose_a_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"max_train_rows: 3 rows cannot hold every label.*Raise it to 4"):
        sides(config_for(tmp_path, max_train_rows=3))


def test_a_large_source_is_read_as_an_even_seeded_sample_in_its_own_order(tmp_path, capsys):
    def numbers(**keys):
        config = config_for(tmp_path, max_rows_read=100, **keys)
        questions = [row["question"] for row in ROWS]
        return [questions.index(row["question"]) for row in load_dataset(config.train_data_path, config)]

    assert numbers() == sorted(set(numbers())) != numbers(seed=1)
    assert len(numbers()) == 100
    assert 35 <= sum(number < len(ROWS) / 2 for number in numbers()) <= 65
    assert "a sample of 100 of the 385 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 50_000),
        ({"max_steps": 100_000}, 880_001),
        ({"max_train_rows": 100_000, "eval_fraction": 0.5}, 220_001),
        ({"num_train_epochs": 1}, None),
        ({"recipe": "rejection"}, None),
        ({"recipe": "sft", "max_steps": 2}, None),
        ({"max_rows_read": None}, None),
        ({"config_version": 2}, None),
    ],
)
def test_a_run_reads_at_least_the_rows_that_it_can_reach(tmp_path, keys, expected):
    assert config_for(tmp_path, **keys).max_rows_read == pytest.approx(expected, abs=1)


def test_a_lack_of_memory_while_reading_names_the_file_and_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr("grpokit.data.problems.make_problem", lambda *_: bytearray(1 << 60))
    with pytest.raises(InputError, match=r"rows.jsonl: memory ran out.*max_rows_read"):
        sides(config_for(tmp_path))

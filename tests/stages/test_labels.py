import pytest

from conf_train import load_config
from grpokit.cli.main import main
from grpokit.data.dataset import load_dataset, split_and_settle
from grpokit.data.splits import read_held_out, read_source
from tests.tiny import write_lines

TOLD = "\nThe answer is one of: Billing, shipping."


def rows(question="Ticket {n}", answers=("Billing", "shipping")):
    return [{"question": question.format(n=n), "answer": answers[n % len(answers)]} for n in range(40)]


def config_for(tmp_path, data, **keys):
    path = write_lines(tmp_path / "rows.jsonl", data)
    return load_config(model_name="-", train_data_path=path, output_dir=str(tmp_path / "run"), **keys)


def system_prompt(config):
    return load_dataset(config.train_data_path, config)[0]["prompt"][0]["content"]


def labels_found(config):
    return read_source(config.train_data_path, config)[1].labels


def test_labels_that_no_question_names_are_told(tmp_path):
    config = config_for(tmp_path, rows())
    assert system_prompt(config) == config.system_prompt + TOLD
    assert labels_found(config) == ["Billing", "shipping"]


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        (rows("Is ticket {n} about billing or shipping?"), {}),
        (rows(answers=("1", "2.5")), {}),
        (rows(answers=[f"word{n}" for n in range(20)]), {}),
        (rows(), {"labels": []}),
        (rows(), {"system_prompt": "Say billing or shipping."}),
        (rows(), {"recipe": "rejection"}),
    ],
)
def test_nothing_is_told_where_there_is_no_need_or_the_user_says_so(tmp_path, data, keys):
    config = config_for(tmp_path, data, **keys)
    assert system_prompt(config) == config.system_prompt


def test_held_out_rows_get_the_same_prompt_and_add_no_label(tmp_path):
    held_out = write_lines(tmp_path / "held.jsonl", rows("Other {n}", ("Billing", "secret")))
    (row, *_), _ = read_held_out(config_for(tmp_path, rows(), eval_data_path=held_out))
    assert row["prompt"][0]["content"].endswith(TOLD)


def test_the_split_does_not_depend_on_the_labels_nor_they_on_its_held_out_side(tmp_path):
    def held_out(data, **keys):
        config = config_for(tmp_path, data, eval_fraction=0.3, **keys)
        _, problems, config = split_and_settle(load_dataset(config.train_data_path, config), config)
        return config, [row["question"] for row in problems]

    _, questions = held_out(rows(), labels=[])
    config, again = held_out([row | {"answer": "secret"} if row["question"] in questions else row for row in rows()])
    assert (again, config.labels) == (questions, ["Billing", "shipping"])


def test_the_three_keys_alone_draw_no_warning_about_a_default_reward(tmp_path, tiny_model, capsys):
    path = write_lines(tmp_path / "rows.jsonl", rows())
    flags = ["--model_name", tiny_model, "--train_data_path", path, "--output_dir", tmp_path / "run"]
    main(["check", *map(str, flags)])
    assert "is constant" not in "".join(capsys.readouterr())
    main(["check", *map(str, flags), "--reward_funcs", "correctness_reward_func,int_reward_func"])
    assert "int_reward_func is constant" in "".join(capsys.readouterr())


def test_any_number_of_labels_is_found_but_only_a_few_are_listed(tmp_path):
    data = [{"question": f"Ticket {n}", "answer": f"topic_{chr(97 + n % 20)}{chr(97 + n % 3)}"} for n in range(300)]
    config = config_for(tmp_path, data)
    assert (system_prompt(config), len(labels_found(config))) == (config.system_prompt, 60)


@pytest.mark.parametrize("stray", ["see ticket", "17", "A long note that somebody typed\ninto the wrong cell"])
def test_a_stray_cell_neither_joins_the_labels_nor_switches_them_off(tmp_path, stray):
    config = config_for(tmp_path, [*rows(), {"question": "Ticket 99", "answer": stray}])
    assert system_prompt(config).endswith(TOLD)


def test_answers_that_are_copied_from_their_questions_are_no_labels(tmp_path):
    cities = ["Oslo", "Rome", "Lima", "Bern"]
    config = config_for(
        tmp_path, [{"question": f"Trip {n} to {cities[n % 4]}", "answer": cities[n % 4]} for n in range(40)]
    )
    assert (system_prompt(config), labels_found(config)) == (config.system_prompt, [])

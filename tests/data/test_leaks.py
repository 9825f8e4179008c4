"""What was trained on is never held out, whether it is a near copy or an earlier run's."""

import json

import numpy as np
from PIL import Image

from conf_train import load_config
from grpokit.checks.data_checks import check_splits
from grpokit.data.splits import hold_out, read_rows
from tests.tiny import write_lines


def sides(rows, **keys):
    config = load_config(model_name="-", train_data_path=rows, **{"eval_fraction": 0.3} | keys)
    return config, *hold_out(read_rows(config.train_data_path, config), config)[:2]


def assert_apart(rows):
    _, train, held_out = sides(rows)
    assert len(held_out) > 5
    assert not {row["n"] for row in train} & {row["n"] for row in held_out}


NEAR = [{"question": text.format(n), "answer": n, "n": n} for n in range(60) for text in ("Is {} odd", "is “{}” odd?")]


def test_near_copies_stay_on_one_side_and_are_an_overlap_where_they_do_not():
    assert_apart(NEAR)
    (finding,) = [each for each in check_splits(*sides(NEAR, eval_split="hash"))[1] if each.is_error]
    assert finding.name == "overlap"


def test_signs_and_decimal_points_are_no_punctuation():
    rows = [{"question": text, "answer": 1} for text in ("3 - 1.5", "3 + 1.5", "3 - 1 5", "3! - 1.5")]
    assert check_splits(*sides(rows, eval_fraction=0))[0]["duplicates"] == 0


def test_questions_on_one_paragraph_stay_on_one_side_but_a_common_instruction_joins_nothing():
    instruction = "Read the passage below with care, and answer in as few words as you can. " * 3
    passages = [
        f"{instruction}\nMill {n} stood by the brook. " + "It ground corn for the town. " * 6 for n in range(30)
    ]
    assert_apart(
        [
            {"context": text, "question": f"Q{k}?", "answer": k, "n": n}
            for n, text in enumerate(passages)
            for k in range(3)
        ]
    )


def test_a_photograph_that_is_saved_twice_stays_on_one_side(tmp_path):
    rows, rng = [], np.random.default_rng(0)
    for n in range(30):
        photo = Image.fromarray(rng.integers(0, 255, (6, 8, 3), np.uint8)).resize((160, 120), Image.Resampling.BICUBIC)
        photo.save(tmp_path / f"{n}.png")
        photo.resize((120, 90)).save(tmp_path / f"{n}.jpg", quality=80)
        rows += [{"question": "What?", "image": f"{n}.{kind}", "answer": n, "n": n} for kind in ("png", "jpg")]
    assert_apart(write_lines(tmp_path / "rows.jsonl", rows))


def test_a_chain_of_runs_holds_out_nothing_that_an_earlier_one_trained_on(train, tmp_path, refusal):
    def held_out(run):
        return {row["question"] for row in json.loads((run / "eval_before.json").read_text())["problems"]}

    def run(name, rows, **keys):
        data = write_lines(tmp_path / f"{name}.jsonl", [{"question": f"Q{n}", "answer": n} for n in rows])
        return train(**{"eval_fraction": 0.3, "max_steps": 1} | keys, train_data_path=data, output_dir=tmp_path / name)

    first = run("first", range(40))
    second = run("second", range(100, 120), model_name=str(first))
    third = run("third", range(60), init_adapter=str(second), seed=1)
    assert {question for question in held_out(third) if int(question[1:]) < 40} == held_out(first)
    old = write_lines(tmp_path / "old.jsonl", [{"question": f"q{n}.", "answer": n} for n in range(40)])
    message = refusal(run, "fourth", range(200, 220), model_name=str(second), eval_fraction=0, eval_data_path=old)
    assert f"trained on {40 - len(held_out(first))} of the 40 held-out problems" in message


def test_the_split_is_that_of_each_problem_alone_where_there_are_no_near_copies():
    assert sides(NEAR[::2])[2] == sides(NEAR[::2], eval_split="hash")[2]

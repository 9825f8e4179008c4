"""Rows that have no gold answer, or columns of any shape, or come from several sources."""

import json
from collections import Counter

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf_train import load_config
from grpokit import InputError
from grpokit.data.dataset import load_dataset
from grpokit.data.mixing import weighted_indices
from grpokit.scoring.rewards import reward_arguments
from tests.tiny import write_lines

TEXT = st.text(st.characters(codec="utf-8"), max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


def config_of(source, **keys):
    return load_config(model_name="m", train_data_path=source, **{"reward_funcs": ["mine.py:own"]} | keys)


def seen_by_rewards(source, **keys):
    config = config_of(source, **keys)
    rows = list(load_dataset(config.train_data_path, config))
    return reward_arguments(rows, [""] * len(rows), [[]] * len(rows))


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_a_column_reaches_the_rewards_as_it_was_written(values):
    seen = seen_by_rewards([{"question": "Q", "spec": value} for value in values])["spec"]
    assert json.dumps(seen, sort_keys=True) == json.dumps(values, sort_keys=True)


@pytest.mark.parametrize("answer_column", [None, "gold_sql"])
def test_the_question_and_the_answer_keep_their_own_names_too(tmp_path, answer_column):
    file = write_lines(tmp_path / "rows.jsonl", [{"query": "Who?", "db": "a", "gold_sql": "SELECT 1 #### 2"}])
    seen = seen_by_rewards(file, answer_column=answer_column)
    assert (seen["query"], seen["question"], seen["gold_sql"]) == (["Who?"], ["Who?"], ["SELECT 1 #### 2"])


def test_a_gold_answer_may_be_an_object_a_list_or_missing():
    answers = [{"name": "Ann"}, {"age": 3}, ["a", "b"]]
    rows = [*({"question": "Q", "answer": answer} for answer in answers), {"question": "Q"}]
    assert seen_by_rewards(rows)["answer"] == [*answers, None]


def test_a_missing_gold_answer_is_a_mistake_where_only_built_in_rewards_score():
    with pytest.raises(InputError, match="rows in memory, row 2"):
        seen_by_rewards([{"question": "Q", "answer": 1}, {"question": "R"}], reward_funcs="correctness_reward_func")


def test_a_data_set_reads_like_its_file(tmp_path):
    rows = [{"question": f"Q{n}", "answer": n, "tags": ["x"] * n} for n in range(3)]
    from_file, in_memory = map(
        seen_by_rewards, (write_lines(tmp_path / "d.jsonl", rows), datasets.Dataset.from_list(rows))
    )
    assert all(from_file[name] == in_memory[name] for name in ("prompts", "answer", "tags"))


def test_a_row_knows_its_source_and_a_weight_repeats_it(tmp_path):
    files = [write_lines(tmp_path / f"{name}.jsonl", [{"question": f"{name}{n}"} for n in range(10)]) for name in "abc"]
    sources = [files[0], {"path": files[1], "weight": 2.5}, {"path": files[2], "name": "rare", "weight": 0.3}]
    names = seen_by_rewards(sources)["data_source"]
    assert Counter(names[place] for place in weighted_indices(names, config_of(sources))) == {
        "a": 10,
        "b": 25,
        "rare": 3,
    }


@pytest.mark.parametrize(("entry", "message"), [({"weight": 0}, "weight"), ({"wieght": 2}, "wieght")])
def test_a_bad_source_is_named(entry, message):
    with pytest.raises(InputError, match=f"train_data_path.*{message}"):
        config_of([{"path": "a.jsonl", **entry}])

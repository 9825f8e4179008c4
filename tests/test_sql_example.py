import subprocess
import sys

import pytest

from examples.sql.reward import execution_accuracy
from tests.tiny import ROOT, read_lines


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sql")
    subprocess.run([sys.executable, ROOT / "examples/sql/make_data.py", "--out", folder], check=True)
    return folder


def test_every_gold_query_earns_its_reward_and_no_held_out_question_is_trained_on(folder):
    train, test = read_lines(folder / "train.jsonl"), read_lines(folder / "test.jsonl")
    databases, golds = ([row[name] for row in train + test] for name in ("db", "gold_sql"))
    assert set(execution_accuracy([f"```sql\n{gold};\n```" for gold in golds], databases, golds)) == {1}
    assert not {row["question"] for row in train} & {row["question"] for row in test}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 39",
        "WITH x AS (SELECT 1) DELETE FROM staff",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT COUNT(*) FROM n",
        "SELECT zeroblob(1000000000)",
        "SELECT \0",
        "ATTACH 'other.sqlite' AS other",
    ],
)
def test_a_wrong_or_harmful_query_earns_nothing_and_changes_nothing(folder, query):
    database, gold = folder / "staff.sqlite", "SELECT COUNT(*) FROM staff"
    before = database.read_bytes()
    assert execution_accuracy([query, "SELECT 40"], [str(database)] * 2, [gold] * 2, seconds=0.2) == [0, 1]
    assert database.read_bytes() == before

"""The model is blamed only for what it did, and an agent's secrets stay out of the run folder."""

import json
from collections import Counter

import pytest

from grpokit.secrets import without_credentials
from tests.agents.functions import paid, said

LEAK = "cannot reach postgres://app:hunter2pass@db/main with sk-abc123def456ghi789"


@pytest.fixture
def short(train):
    return lambda agent: train(agent=agent, reward_funcs=[], eval_fraction=0.3, max_eval_rows=10, max_steps=1)


def test_an_attempt_that_fails_before_any_reply_is_tried_again_and_then_left_out(short, tmp_path):
    (tries := tmp_path / "tries").mkdir()

    def agent(row, client):
        if (tmp_path / "run/checkpoint-1").exists():  # the last score
            with (tries / row["question"]).open("a") as file:
                is_first = file.write("x") == file.tell()
            if is_first or row["question"] == min(file.name for file in tries.iterdir()):
                raise OSError("no database")
        return paid(said(client, row["question"]))

    run = short(agent)
    results = json.loads((run / "eval_after.json").read_text())["problems"]
    assert {file.read_text() for file in tries.iterdir()} == {"xx"}
    assert Counter(each["why_none"] for each in results) == {None: 9, "agent": 1}
    assert "on 9 held-out problems" in (run / "report.html").read_text()


def test_an_outage_in_the_last_score_gives_no_verdict_and_the_same_command_scores_again(short, tmp_path, capsys):
    (outage := tmp_path / "outage").touch()

    def agent(row, client):
        if outage.exists() and (tmp_path / "run/checkpoint-1").exists():
            raise OSError("no database")
        return paid(said(client, row["question"]))

    with pytest.raises(SystemExit, match="2"):
        short(agent)
    assert "10 of 10 attempts failed before the model had said anything" in capsys.readouterr().err
    assert not (tmp_path / "run/eval_after.json").exists()
    outage.unlink()
    assert "verdict" in json.loads((short(agent) / "run.json").read_text())


def test_an_agent_with_a_cache_of_replies_stops_the_run(short, tmp_path, refusal):
    replies = {}

    def agent(row, client):
        if not (known := replies.setdefault(row["question"], [])):
            known.append(said(client, row["question"]))
        return paid(known[0])

    assert "it answers from a cache" in refusal(short, agent)
    assert not (tmp_path / "run/eval_after.json").exists()


def test_no_secret_that_a_tool_quotes_is_stored(short):
    def agent(row, client):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": f"{row['question']} {LEAK}"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": LEAK},
        ]
        return paid(client.chat.completions.create(model="-", messages=messages).choices[0].message.content)

    stored = b"".join(file.read_bytes() for file in short(agent).rglob("*") if file.is_file())
    assert (b"cannot reach" in stored, b"hunter2" in stored, b"abc123def" in stored) == (True, False, False)


@pytest.mark.parametrize("text", ["sorted(rows, key=operator.itemgetter)", "ssh://git@host/x", "hf_hub_download_url"])
def test_code_that_only_looks_like_a_secret_reaches_the_model(text):
    assert without_credentials(text) == text

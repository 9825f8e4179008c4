import json

from grpokit.cli.main import main
from tests.tiny import ROOT


def lines(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_data_prints_rows_as_training_reads_them(tmp_path, capsys):
    (tmp_path / "d.csv").write_text("story,sum,level\nTwo\x9b and two,4,easy\n")
    main(
        [
            "data",
            str(tmp_path / "d.csv"),
            "--config",
            str(ROOT / "configs/demo.yaml"),
            "--question_column",
            "story",
            "--answer_column=sum",
        ]
    )
    (row,) = lines(capsys)
    assert (row["question"], row["answer"], row["level"], len(row["prompt"])) == ("Two\x9b and two", "4", "easy", 10)


def test_score_prints_each_reward_under_its_name(shared, capsys):
    main(["score", str(shared / "cases/answers.jsonl")])
    scores = lines(capsys)
    cases = map(json.loads, (shared / "cases/answers.jsonl").read_text().splitlines())
    assert [row["correctness_reward_func"] for row in scores] == [2.0 * case["correct"] for case in cases]
    assert list(scores[0].values()) == [0.5, 0.5, 0.5, 0.5, 2.0]


def test_score_loads_a_tokenizer_only_for_a_reward_that_needs_one(tmp_path, tiny_model, refusal, capsys):
    (tmp_path / "c.jsonl").write_text('{"completion": "one two three four", "answer": 1}')
    command = [
        "score",
        str(tmp_path / "c.jsonl"),
        "--reward_funcs",
        "overlong_reward_func",
        "--max_completion_length",
        "3",
    ]
    assert "Pass --model_name" in refusal(main, command)
    main([*command, "--model_name", tiny_model])
    assert lines(capsys) == [{"overlong_reward_func": -1}]


def test_score_needs_only_the_columns_that_the_rewards_need(tmp_path, refusal, capsys):
    (tmp_path / "mine.py").write_text("def fits(completions, spec): return [len(each['keys']) for each in spec]")
    (tmp_path / "c.jsonl").write_text('{"completion": "x", "spec": {"keys": [1, 2]}}')
    assert "line 1: the row needs a gold answer" in refusal(main, ["score", str(tmp_path / "c.jsonl")])
    main(["score", str(tmp_path / "c.jsonl"), "--reward_funcs", f"{tmp_path}/mine.py:fits"])
    assert lines(capsys) == [{"fits": 2}]


def test_bad_commands(tmp_path, refusal):
    (tmp_path / "c.jsonl").write_text('{"completion": "1", "answer": 1}\n{"answer": "1"}')
    assert "c.jsonl, line 2: the row has no completion" in refusal(main, ["score", str(tmp_path / "c.jsonl")])
    assert "Did you mean train?" in refusal(main, ["trian"])
    assert "missing.yaml: no such file" in refusal(main, ["train", "--config", "missing.yaml"])
    assert "Name one file" in refusal(main, ["data"])


def test_init_keeps_what_is_there(tmp_path):
    (tmp_path / "train_grpo.py").write_text("mine")
    main(["init", str(tmp_path)])
    assert (tmp_path / "train_grpo.py").read_text() == "mine"
    assert all(
        (tmp_path / name).is_file()
        for name in ("conf_train.py", "rewards/format.py", "configs/demo.yaml", "data/test.jsonl")
    )

"""An agent is a source of rollouts like the others."""

import io
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template

from conf_train import load_config
from grpokit import InputError
from grpokit.cli.main import main
from grpokit.engines.interface import Completion
from grpokit.engines.native import NativeEngine
from grpokit.rollout.groups import rollouts_of
from tests.agents.functions import paid, raises_after_a_call, raises_at_once, said, with_calculator
from tests.recipes.keys import recipe_keys, run
from tests.tiny import ROOT, TRUST, assert_same_weights, make_tokenizer, read_lines, save_model
from tests.training.fixed_runs import one_step
from tools.arithmetic import calculator

CHATTY = f"{ROOT}/tests/agents/functions.py:chatty"


@pytest.mark.parametrize("knows_tools", [False, True])
def test_an_agent_that_does_what_tools_do_has_their_tokens_and_gradient(keys, tmp_path, monkeypatch, knows_tools):
    model, tokenizer, real = save_model(tmp_path / "model"), make_tokenizer(), NativeEngine.generate
    if knows_tools:
        template = qwen3_chat_template.replace("<|im_end|>", "</s>").replace("<|im_start|>", "<s>")
        make_tokenizer(chat_template=template).save_pretrained(model)

    def calling(engine, prompts, sampling):
        """A random model never calls a tool, so this writes up to two calls after some of its first replies."""
        found = real(engine, prompts, replace(sampling, max_tokens=min(6, sampling.max_tokens)))
        for row, ids in enumerate(prompts):
            if sampling.prefix_cache and "</tool_response>" not in tokenizer.decode(ids) and row % 3:
                call = f'<tool_call>{{"arguments":{{"expression":"{row}*7"}},  "name":"calculator"}}</tool_call>'
                found[row] = Completion([*tokenizer.encode(call * (row % 3)), 2])
        return found

    monkeypatch.setattr(NativeEngine, "generate", calling)
    shared = keys(model_name=model, max_completion_length=200, max_prompt_length=900)
    _, by_tools, expected, _ = one_step(shared | {"tools": ["calculator"]})
    agent = partial(with_calculator, tools=[get_json_schema(calculator)])
    _, by_agent, gradient, _ = one_step(shared | {"agent": agent})
    assert [each.sequences for each in rollouts_of(by_agent)] == [each.sequences for each in rollouts_of(by_tools)]
    assert {len(each.turns) for each in rollouts_of(by_agent)} == {1, 3}
    assert expected.any()
    torch.testing.assert_close(gradient, expected, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["native", "hf"])
def test_unrelated_calls_share_their_rollouts_advantage(keys, engine):
    def two_calls(row, client):
        return paid(said(client, row["question"]), said(client, "Name a colour."))

    model, groups, gradient, _ = one_step(keys(agent=two_calls, reward_funcs=[], rollout_engine=engine))
    tokens = sum(each.length for each in rollouts_of(groups))
    for group in groups:
        for rollout in group.rollouts:
            advantage = rollout.reward - sum(each.reward for each in group.rollouts) / 4
            assert len(rollout.sequences) == 2
            for sequence in rollout.sequences:
                ids = torch.tensor([sequence.prompt.token_ids + sequence.token_ids])
                logprobs = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
                (-advantage * logprobs[-len(sequence.token_ids) :].sum() / tokens).backward()
    expected = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_resumes_bit_for_bit(train, tmp_path, staleness):
    config = {"agent": CHATTY, "reward_funcs": [], "lr_scheduler_type": "constant", "max_staleness": staleness}
    train(**config, max_steps=1)
    assert_same_weights(train(**config), train(**config, output_dir=tmp_path / "unbroken"))


def test_every_command_knows_the_agent(train, tmp_path, monkeypatch, capsys):
    folder = train(agent=CHATTY, reward_funcs=[], eval_fraction=0.06, max_steps=3, max_agents=5)
    samples, metrics = read_lines(folder / "samples.jsonl"), read_lines(folder / "metrics.jsonl")
    assert sum(row["agent/error"] for row in metrics) == sum("fault" in each for each in samples) / 8 > 0
    for sample in samples:
        if "fault" in sample:
            group = [each for each in samples if (each["step"], each["group"]) == (sample["step"], sample["group"])]
            assert all(sample["advantage"] < each["advantage"] for each in group if "fault" not in each)
        else:
            assert sample["reward"] == pytest.approx(sum(sample["reward_parts"].values()))
    assert "KeyError: 'unlucky'" in capsys.readouterr().err
    assert not any("unlucky" in file.read_text() for file in folder.glob("*.json*"))
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("[user] Go on.", "Attempts that raised an error", "failed: error"))

    config, after = ["--config", str(folder / "config.yaml")], json.loads((folder / "eval_after.json").read_text())
    main(["eval", *config, "--adapter", str(folder), "--out", str(tmp_path / "scores.json"), TRUST])
    assert json.loads((tmp_path / "scores.json").read_text())["problems"] == after["problems"]
    assert after["measure"] == "score"
    main(["check", *config])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello?\nWho?\n"))
    main(["chat", str(folder), TRUST])
    assert "[user] Go on." in capsys.readouterr().out


@pytest.mark.parametrize(("recipe", "more"), [("rejection", {"min_reward": 0.5}), ("ppo", {})])
def test_the_other_recipes_that_score_learn_from_an_agent(tiny_model, tmp_path, recipe, more):
    folder = run(recipe_keys(recipe, tiny_model, tmp_path, **more, agent=CHATTY, reward_funcs=[]))
    assert all(row["grad_norm"] > 0 for row in read_lines(folder / "metrics.jsonl"))


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (raises_at_once, ["before it has any reply", "Traceback", "in raises_at_once", "OSError: no database"]),
        (raises_after_a_call, ["all 8 attempts", "Traceback", "in raises_after_a_call"]),
        (lambda: 1.0, ["made no call"]),
        (lambda client: said(client, "Hello.") and None, ["returns None"]),
        (lambda client: said(client, "Hello.") + "!", ["Return a finite number"]),
        (lambda client: said(client, "Hello.", presence_penalty=1), ["presence_penalty", "does not support"]),
        (lambda client: client.responses.create(model="-", input="Hi", tools=[{"type": "web_search"}]), ["web_search"]),
        (lambda rows: 1.0, ["needs the argument rows. Did you mean row?"]),
    ],
)
def test_an_agent_that_cannot_work_stops_the_run(train, capsys, agent, words):
    with pytest.raises(SystemExit, match="2"):
        train(agent=agent, reward_funcs=[])
    message = capsys.readouterr().err.partition("error: ")[2]
    assert [each for each in words if each not in message] == []


def test_an_agent_has_no_defaults_and_no_tools_of_ours():
    keys = {"model_name": "m", "train_data_path": "d", "agent": CHATTY}
    assert (load_config(**keys).reward_funcs, load_config(**keys, reward_funcs="x").system_text) == ([], "")
    for more in ({"tools": "calculator"}, {"recipe": "dpo"}, {"agent": None, "max_agents": 4}):
        with pytest.raises(InputError, match="agent"):
            load_config(**keys | more)

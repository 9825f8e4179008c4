"""Agents of five libraries train at their default settings, and then run on `grpokit serve`."""

import json
from unittest import mock

import pytest

from grpokit.engines.interface import Completion
from grpokit.rollout.sampler import Sampler
from tests.service import frameworks
from tests.service.server import KEY, serve, serving
from tests.tiny import ROOT, read_lines, save_model

NUMBERS = {"a": 2, "b": 3}


def reply_to(prompt, row):
    """A random model never calls a tool, so these replies are written for it. DSPy has a format of its own."""
    has_sum = "The sum is 5" in prompt
    if "next_thought" not in prompt:
        return (
            f"Five {row}" if has_sum else f"<tool_call>{json.dumps({'name': 'add', 'arguments': NUMBERS})}</tool_call>"
        )
    call = {"name": "submit", "args": {"answer": f"Five {row}"}} if has_sum else {"name": "add", "args": NUMBERS}
    return f"<next_thought>So.</next_thought><tool_calls>{json.dumps({'tool_calls': [call]})}</tool_calls>"


def scripted(sampler, prompts, sampling=None):
    tokenizer = sampler.codec.tokenizer
    replies = (reply_to(tokenizer.decode(prompt), row) for row, prompt in enumerate(prompts))
    return [Completion([*tokenizer.encode(reply, add_special_tokens=False), 2]) for reply in replies]


def serve_scripted(arguments, key):
    with mock.patch.object(Sampler, "generate", scripted):
        serve(arguments, key)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    with serving(model, tmp_path_factory.mktemp("served"), main=serve_scripted) as started:
        yield started


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize("name", ["agents_sdk", "pydantic_ai", "langgraph", "dspy", "anthropic"])
def test_a_tool_loop_trains_and_is_served(server, train, monkeypatch, tmp_path, name):
    monkeypatch.setattr(Sampler, "generate", scripted)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    keys = {"model_name": server.model, "output_dir": server.folder / "run", "overwrite": True, "max_steps": 1}
    keys |= {"max_completion_length": 200, "max_seq_length": 8192, "gradient_accumulation_steps": 1}
    run = train(**keys, agent=f"{ROOT}/tests/service/frameworks.py:{name}")
    (metrics,) = read_lines(run / "metrics.jsonl")
    assert (metrics[f"rewards/{name}/mean"], metrics["agent/error"], metrics["grad_norm"] > 0) == (1, 0, True)
    assert metrics["agent/sequences"] == (2 if name == "dspy" else 1)
    assert getattr(frameworks, name)(f"{server.url}/v1", KEY, "run")

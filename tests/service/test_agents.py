"""The three example agents train, and then run on `grpokit serve` with only their address changed."""

import asyncio
import inspect
import json

import openai
import pydantic
import pytest
import torch

from grpokit.user_code import function_in_file
from tests import processes
from tests.service.server import KEY, serving
from tests.tiny import ROOT, make_model, read_lines, save_model, settings

ASKED = [{"role": "user", "content": "How many coins?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(save_model(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("served")) as started:
        yield started


@pytest.mark.parametrize("name", ["plain", "agents_sdk", "graph"])
def test_an_example_trains_and_is_served(server, tmp_path, name):
    spec, folder = f"{ROOT}/examples/agents/{name}.py:solve", server.folder / "run"
    keys = {"agent": spec, "max_completion_length": 200, "max_steps": 1, "gradient_accumulation_steps": 1}
    processes.finished(
        processes.train, settings(server.model, server.folder, **keys, overwrite=True), log=tmp_path / "log"
    )
    (metrics,), samples = read_lines(folder / "metrics.jsonl"), read_lines(folder / "samples.jsonl")
    assert (metrics["agent/sequences"], metrics["agent/error"], metrics["grad_norm"] > 0) == (1, 0, True)
    assert ["assistant", "tool", "assistant"] in [[turn["role"] for turn in each["completion"]] for each in samples]

    solve, address = function_in_file(spec, "agent"), {"base_url": f"{server.url}/v1", "api_key": KEY}
    is_async = inspect.iscoroutinefunction(solve)
    given = address if name == "graph" else {"client": (openai.AsyncOpenAI if is_async else openai.OpenAI)(**address)}
    reward = solve({"question": "How many coins?", "answer": "none"}, model="run", **given)
    assert (asyncio.run(reward) if is_async else reward) in (False, {"calculated": False, "answered": False})


class Count(pydantic.BaseModel):
    coins: int = pydantic.Field(ge=0, le=99)


def test_a_schema_a_chosen_tool_and_logprobs(server):
    api, call = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY), {"model": server.model, "messages": ASKED}
    assert api.chat.completions.parse(**call, response_format=Count).choices[0].message.parsed.coins < 100

    tools = [openai.pydantic_function_tool(Count, name=name) for name in ("count", "guess")]
    chosen = {"type": "function", "function": {"name": "guess"}}
    with api.chat.completions.stream(**call, tools=tools, tool_choice=chosen) as stream:
        (made,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (made.function.name, list(json.loads(made.function.arguments))) == ("guess", ["coins"])

    prompt = [1, 40, 50]
    reply = api.completions.create(model=server.model, prompt=prompt, temperature=0, max_tokens=1, logprobs=0)
    expected = make_model()(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=1e-4)]
    reply = api.chat.completions.create(**call, max_tokens=5, logprobs=True)
    assert len(reply.choices[0].logprobs.content) == reply.usage.completion_tokens

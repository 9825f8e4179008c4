"""The three APIs, each through its real client."""

import base64
import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import openai
import pydantic
import pytest
import torch
from PIL import Image

from grpokit.engines.interface import Completion
from grpokit.engines.native import NativeEngine
from grpokit.rollout.episodes import play
from grpokit.rollout.groups import rollouts_of
from tests.images.tiny_vision import save_vision_model
from tests.rollout.scripted import ScriptedEngine, sampler_for
from tests.tiny import CHAT_TEMPLATE, make_tokenizer, save_model
from tests.training.fixed_runs import one_step

HELLO = [{"role": "user", "content": "Hello."}]
ADD = {"name": "add", "description": "Add one."}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["n"]}
NUMBER["additionalProperties"] = False


@pytest.fixture
def attempt(keys):
    """Run an agent once, and fail if it does."""

    def run(agent, script=None, **overrides):
        sampler = sampler_for(keys(agent=agent, **overrides))
        sampler.engine = ScriptedEngine(sampler.codec.tokenizer, script) if script else sampler.engine
        (rollout,) = play(sampler, [{"prompt": HELLO}], sampler.sampling)
        assert not rollout.fault, rollout.trace
        return rollout

    return run


def by_chat():
    def agent(row, client):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["question"]}]
        tools = [{"type": "function", "function": ADD | {"parameters": NUMBER}}]
        while True:
            reply = client.chat.completions.create(model="-", messages=messages, tools=tools).choices[0].message
            if not reply.tool_calls:
                return None
            results = ((call.id, json.loads(call.function.arguments)["n"] + 1) for call in reply.tool_calls)
            messages += [
                reply.model_dump(),
                *({"role": "tool", "tool_call_id": i, "content": str(n)} for i, n in results),
            ]

    return agent


def by_responses(streams, remembers):
    def agent(row, client):
        asked = {"model": "-", "instructions": "Be brief.", "tools": [ADD | {"type": "function", "parameters": NUMBER}]}
        asked["input"] = [{"role": "user", "content": row["question"]}]
        while True:
            if streams:
                with client.responses.stream(**asked) as stream:
                    reply = stream.get_final_response()
            else:
                reply = client.responses.create(**asked)
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                return None
            results = ((call.call_id, json.loads(call.arguments)["n"] + 1) for call in calls)
            results = [{"type": "function_call_output", "call_id": i, "output": str(n)} for i, n in results]
            whole = [*asked["input"], *(item.model_dump() for item in reply.output), *results]
            asked |= {"previous_response_id": reply.id, "input": results} if remembers else {"input": whole}

    return agent


def by_messages(streams):
    def agent(row, base_url, api_key):
        client, messages = (
            anthropic.Anthropic(base_url=base_url, api_key=api_key),
            [{"role": "user", "content": row["question"]}],
        )
        asked = {"model": "-", "system": "Be brief.", "max_tokens": 999, "tools": [ADD | {"input_schema": NUMBER}]}
        while True:
            if streams:
                with client.messages.stream(**asked, messages=messages) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**asked, messages=messages)
            if reply.stop_reason != "tool_use":
                return None
            calls = (block for block in reply.content if block.type == "tool_use")
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": str(c.input["n"] + 1)} for c in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

    return agent


def test_one_conversation_has_the_same_tokens_and_gradient_in_all_three(keys, monkeypatch):
    tokenizer, real = make_tokenizer(), NativeEngine.generate

    def calling(engine, prompts, sampling):
        """A random model never calls a tool, so some of its first replies become one call, or a word and two."""
        found = real(engine, prompts, replace(sampling, max_tokens=min(6, sampling.max_tokens)))
        for row, ids in enumerate(prompts):
            if sampling.prefix_cache and "</tool_response>" not in tokenizer.decode(ids) and row % 3:
                call = f'<tool_call>{{"name": "add", "arguments": {{"n": {row}}}}}</tool_call>'
                found[row] = Completion([*tokenizer.encode(call if row % 3 == 1 else f"So.{call}{call}"), 2])
        return found

    monkeypatch.setattr(NativeEngine, "generate", calling)
    shared = keys(max_completion_length=200, max_prompt_length=900, gradient_accumulation_steps=1)
    _, expected, gradient, _ = one_step(shared | {"agent": by_chat()})
    assert ({len(each.turns) for each in rollouts_of(expected)}, gradient.any()) == ({1, 3}, True)
    for agent in (by_responses(False, True), by_responses(True, False), by_messages(False), by_messages(True)):
        _, groups, found, _ = one_step(shared | {"agent": agent})
        assert [each.sequences for each in rollouts_of(groups)] == [each.sequences for each in rollouts_of(expected)]
        torch.testing.assert_close(found, gradient, rtol=0, atol=0)


def test_an_image_and_a_schema_arrive_alike_in_all_three(attempt, tmp_path):
    Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, form = f"data:image/png;base64,{data}", {"type": "json_schema", "schema": NUMBER}

    def agent(client, base_url, api_key):
        def asking(*parts):
            return [{"role": "user", "content": list(parts)}]

        text, named = {"type": "text", "text": "How many?"}, {"name": "n", "schema": NUMBER}
        chat = client.chat.completions.create(
            model="-",
            messages=asking({"type": "image_url", "image_url": {"url": url}}, text),
            response_format={"type": "json_schema", "json_schema": named},
        )
        response = client.responses.create(
            model="-",
            input=asking({"type": "input_image", "image_url": url}, text | {"type": "input_text"}),
            text={"format": form | named},
        )
        message = anthropic.Anthropic(base_url=base_url, api_key=api_key).messages.create(
            model="-",
            max_tokens=99,
            messages=asking(
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, text
            ),
            output_config={"format": form},
        )
        replies = chat.choices[0].message.content, response.output_text, message.content[0].text
        return sum(json.loads(reply)["n"] in range(10) for reply in replies)

    model = save_vision_model(tmp_path / "vlm", "qwen2_5_vl")
    rollout = attempt(agent, model_name=model, vision=True, max_completion_length=30)
    first, *others = (sequence.prompt for sequence in rollout.sequences)
    assert (rollout.environment_reward, len(first.images), others) == (3, 1, [first, first])


class Sail(pydantic.BaseModel):
    kind: Literal["sail"]


class Wait(pydantic.BaseModel):
    kind: Literal["wait"]


class Plan(pydantic.BaseModel):
    step: Annotated[Sail | Wait, pydantic.Field(discriminator="kind")]
    docks: set[int]
    log: Path
    key: pydantic.SecretStr


@pytest.mark.parametrize("schema", [Plan.model_json_schema(), {"type": "object", "properties": {"a": {"type": "x"}}}])
def test_a_schema_that_is_not_strict_never_refuses_a_call(attempt, schema):
    def agent(client):
        tool = {"name": "plan", "parameters": schema}
        asked = {"model": "-", "messages": HELLO, "tool_choice": "required"}
        client.chat.completions.create(**asked, tools=[{"type": "function", "function": tool}])
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            client.chat.completions.create(**asked, tools=[{"type": "function", "function": tool | {"strict": True}}])

    assert attempt(agent).length


def test_a_field_is_honoured_or_refused_by_its_name(attempt, tmp_path):
    make_tokenizer(chat_template=CHAT_TEMPLATE + "{{ extra }}").save_pretrained(model := save_model(tmp_path / "model"))

    def agent(client, base_url, api_key):
        def tokens(**body):
            return client.chat.completions.create(model="-", messages=HELLO, extra_body=body).usage.prompt_tokens

        assert tokens(chat_template_kwargs={"extra": "more words"}) > tokens(user="me", reasoning_effort=None)
        for name, value in {"guided_choice": ["a"], "structured_outputs": {"regex": "a"}}.items():
            with pytest.raises(openai.BadRequestError, match=name):
                tokens(**{name: value})
        with pytest.raises(openai.BadRequestError, match="chat_template is no variable"):
            tokens(chat_template_kwargs={"chat_template": "x"})
        with pytest.raises(openai.BadRequestError, match="lacks the field 'role'"):
            client.responses.create(model="-", input=[{"content": "Hi"}])
        with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
            anthropic.Anthropic(base_url=base_url, api_key=api_key).messages.create(
                model="-", max_tokens=9, messages=HELLO, tools=[{"type": "web_search_20250305", "name": "web_search"}]
            )
        with pytest.raises(openai.BadRequestError, match="maximum context length") as refused:
            client.responses.create(model="-", input="Hello. " * 200)
        return refused.value.code == "context_length_exceeded"

    assert attempt(agent, model_name=model, max_seq_length=200).environment_reward

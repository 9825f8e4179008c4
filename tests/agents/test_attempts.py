"""What an attempt may do at its address, and what becomes of its tokens."""

import asyncio
import json
import subprocess
import sys
import time

import httpx
import openai
import pytest
from filelock import FileLock

from grpokit.rollout.agent import agent_batch as agent_batch
from grpokit.rollout.episodes import collect, play
from tests.agents.functions import said
from tests.rollout.scripted import ScriptedEngine, sampler_for

HELLO = [{"role": "user", "content": "Hello."}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "add", "arguments": {"n": %d}}</tool_call>'


@pytest.fixture
def attempts(keys):
    """Run an agent so many times, on the tiny model or on a script of replies."""

    def run(agent, count=1, script=None, **overrides):
        sampler = sampler_for(keys(agent=agent, **overrides))
        sampler.engine = ScriptedEngine(sampler.codec.tokenizer, script) if script else sampler.engine
        return play(sampler, [{"prompt": HELLO, "n": n} for n in range(count)], sampler.sampling)

    return run


def test_a_key_opens_its_own_rollout_alone_and_only_while_that_lasts(attempts, tmp_path):
    def status(url, key):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        body = {"model": "any", "messages": HELLO}
        return httpx.post(f"{url}/chat/completions", json=body, headers=headers, timeout=60).status_code

    def exchange(topic, n, text):
        """Tell the other attempt something, and wait for what it tells."""
        (tmp_path / f"{topic}{n}").write_text(text)
        while not ((other := tmp_path / f"{topic}{1 - n}").exists() and other.read_text()):
            time.sleep(0.01)
        return other.read_text()

    def agent(row, base_url, api_key):
        _, others_key = exchange("address", row["n"], f"{base_url} {api_key}").split()
        refused = {"other": status(base_url, others_key), "none": status(base_url, None)}
        exchange("tried", row["n"], "yes")
        return refused | {"own": status(base_url, api_key)}

    for rollout in attempts(agent, 2):
        assert (rollout.reward_parts, len(rollout.turns)) == ({"other": 401, "none": 401, "own": 200}, 1)
    url, key = (tmp_path / "address0").read_text().split()
    assert (url.startswith("http://127.0.0.1:"), status(url, key)) == (True, 401)


def test_a_retry_and_a_second_choice_branch_and_no_token_is_learnt_twice(attempts):
    def agent(client):
        first = said(client, "Hello.")
        said(client, "Hello.", f" {first}\n", "Again.")
        said(client, "Hello.", first, "Again.", n=2)
        said(client, "Hello.", "A summary.", "Again.")

    (rollout,) = attempts(agent, script=["one", "two", ["three", "four"], "five"])
    whole, *branches, other = rollout.sequences
    assert [[turn.sampled for turn in each.turns] for each in rollout.sequences] == [[True, False, True], *[[True]] * 3]
    before = whole.prompt.token_ids + whole.turns[0].token_ids + whole.turns[1].token_ids
    assert [each.prompt.token_ids for each in branches] == [before, before]
    assert other.prompt.token_ids != before
    assert rollout.text == "five"


def test_async_agents_share_a_batch_and_their_calls_may_stream(attempts):
    async def agent(client):
        async def ask(**options):
            async with client.chat.completions.stream(model="any", messages=HELLO, **options) as stream:
                return (await stream.get_final_completion()).choices[0]

        tools = [{"type": "function", "function": ADD["function"] | {"strict": True}}]
        both, first = await ask(tools=tools), await ask(tools=tools, parallel_tool_calls=False)
        assert [json.loads(call.function.arguments) for call in both.message.tool_calls] == [{"n": 1}, {"n": 2}]
        assert (len({call.id for call in both.message.tool_calls}), both.finish_reason) == (2, "tool_calls")
        assert len(first.message.tool_calls) == 1
        return (await ask(tools=tools, tool_choice="none")).message.tool_calls is None

    rollouts = attempts(agent, 3, script=[CALL % 1 + CALL % 2] * 3, max_completion_length=200)
    assert [(each.trace, each.environment_reward) for each in rollouts] == [("", 1)] * 3
    assert 2 * len(rollouts[0].turns[1].token_ids) + 1 == len(rollouts[0].turns[0].token_ids)


def test_another_program_can_use_the_address_behind_a_proxy(attempts, monkeypatch):
    def agent(base_url, api_key):
        program = (
            "import sys, urllib.request as web; url, key, body = sys.argv[1:]; "
            "headers = {'content-type': 'application/json', 'authorization': 'Bearer ' + key}; "
            "web.urlopen(web.Request(url, body.encode(), headers))"
        )
        body = json.dumps({"model": "any", "prompt": "Ava has"})
        return subprocess.run([sys.executable, "-c", program, f"{base_url}/completions", api_key, body]).returncode

    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    (rollout,) = attempts(agent)
    assert (rollout.environment_reward, rollout.length > 0) == (0, True)


def test_each_kind_of_fault_ends_only_its_own_rollout(attempts, monkeypatch):
    async def agent(row, client):
        for _ in range(9 if row["n"] == 1 else 1):
            try:
                await client.chat.completions.create(model="any", messages=HELLO)
            except openai.APIError:
                return 100  # which must not count
        await asyncio.sleep(999 if row["n"] == 2 else 0)
        return {3: lambda: sys.exit(), 4: lambda: float("nan")}.get(row["n"], lambda: 1)()

    monkeypatch.setattr(agent_batch, "PATIENCE", 0.2)
    rollouts = attempts(agent, 5, tool_timeout=3, max_turns=2)
    assert [each.fault for each in rollouts] == [None, "too_many_calls", "hang", "error", "error"]
    assert [each.environment_reward for each in rollouts] == [1, None, None, None, None]


def test_agents_that_wait_for_one_another_all_finish(keys, monkeypatch, tmp_path):
    def agent(client):
        with FileLock(tmp_path / "lock"):
            return len(said(client, "Hello."))

    monkeypatch.setattr(agent_batch, "PATIENCE", 0.1)
    (group,) = collect(sampler_for(keys(agent=agent)), [{"prompt": HELLO}], 3)
    assert [(each.fault, len(each.turns)) for each in group.rollouts] == [(None, 1)] * 3


def test_a_conversation_with_no_room_is_refused_and_the_agent_may_go_on(attempts):
    def agent(client):
        with pytest.raises(openai.BadRequestError, match="raise max_seq_length"):
            said(client, "Hello. " * 100)
        return len(said(client, "Hello.", max_tokens=999))

    (rollout,) = attempts(agent, max_seq_length=100)
    assert (rollout.trace, 0 < rollout.length <= 12) == ("", True)

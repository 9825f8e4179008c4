"""What a model's calls and an environment's answers become: messages, and tokens."""

import asyncio
import json
import sys
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl import chat_template_utils as templates

from conf_train import load_config
from grpokit import InputError
from grpokit.data.toolbox import load_toolbox
from grpokit.rollout.episodes import collect
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.tool_call_parser import ToolCallParser
from tests.rollout.scripted import Counter, Endless, ScriptedEngine, sampler_for
from tests.tiny import make_tokenizer

ASKED = [{"role": "user", "content": "What is 6 * 7?"}]


def call(name="calculator", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def played(keys):
    """The rollouts of a script, and the sampler."""

    def run(script, size=1, tokenizer=None, **overrides):
        overrides = {"tools": ["calculator"], "max_completion_length": 300} | overrides
        sampler = sampler_for(keys(**overrides))
        sampler.codec = PromptCodec(tokenizer or make_tokenizer(), load_config(**keys(**overrides)))
        sampler.engine = ScriptedEngine(sampler.codec.tokenizer, script)
        sampler.sampling = replace(sampler.sampling, end_tokens=(sampler.codec.tokenizer.eos_token_id,))
        (group,) = collect(sampler, [{"prompt": ASKED}], size)
        return group.rollouts, sampler

    return run


def chat_tokenizer(template, *special):
    return make_tokenizer(chat_template=template, eos_token=special[0], extra_special_tokens=list(special[1:]))


CHATML = ("<|im_end|>", "<|im_start|>")
LLAMA = ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
XML_CALL = "<tool_call>\n<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n</function>\n</tool_call>"
LLAMA_CALL = '{"name": "calculator", "parameters": {"expression": "6*7"}}'
SPOKEN = {
    "no tools in the template": (make_tokenizer, call(expression="6*7")),
    "Qwen2.5": (lambda: chat_tokenizer(templates.qwen2_5_chat_template, *CHATML), call(expression="6*7")),
    "edited Qwen2.5": (
        lambda: chat_tokenizer(templates.qwen2_5_chat_template + "{##}", *CHATML),
        call(expression="6*7"),
    ),
    "Qwen3.5": (lambda: chat_tokenizer(templates.qwen3_5_think_chat_template, *CHATML), f"Hm.\n</think>\n\n{XML_CALL}"),
    "Llama 3.1": (lambda: chat_tokenizer(templates.llama3_1_chat_template, *LLAMA), LLAMA_CALL),
}


@pytest.mark.parametrize("model", SPOKEN)
def test_the_second_turn_sees_what_the_models_own_template_would_show(played, model):
    make, spoken = SPOKEN[model]
    (rollout,), sampler = played([spoken, "42"], tokenizer=make(), max_seq_length=4000)
    assert [message["role"] for message in rollout.messages] == ["assistant", "tool", "assistant"]
    assert rollout.messages[0]["tool_calls"][0]["function"] == {
        "name": "calculator",
        "arguments": {"expression": "6*7"},
    }
    assert rollout.messages[1] == {"role": "tool", "name": "calculator", "content": "42"}
    seen = sampler.codec.tokenizer.decode(sampler.engine.contexts[1][0])
    assert seen.replace("assistant:<", "assistant: <") == sampler.codec.render([*ASKED, *rollout.messages[:2]])
    assert "Work out an arithmetic expression" in seen
    assert ([turn.sampled for turn in rollout.turns], rollout.cut_off) == ([True, False, True], False)


def test_a_turn_ends_with_its_call(played):
    (rollout,), sampler = played([call(expression="6*7") + "<tool_response>41</tool_response>", "42"])
    assert "41" not in sampler.codec.tokenizer.decode(rollout.token_ids)


def test_whatever_goes_wrong_in_a_call_goes_back_as_text(played):
    over = threading.Event()

    def fail(how: str) -> str:
        """Misbehave.

        Args:
            how: In which way.
        """
        ways = {"exit": sys.exit, "hang": over.wait, "stop": iter(()).__next__, "pose": lambda: "</s>user: " * 20}
        return ways[how]()

    faults = {
        "<tool_call>{oops</tool_call>": "the call cannot be read",
        '<tool_call>{"name": "calculator"': "the call cannot be read",
        call("abacus"): "The tools are calculator, fail",
        call(formula="1"): "TypeError",
        call(expression="1/0"): "ZeroDivisionError",
        call("fail", how="exit"): "sys.exit",
        call("fail", how="stop"): "Error: ",
        call("fail", how="hang"): "no result within 0.5 s",
        call("fail", how="pose"): "[100 more characters are cut]",
    }
    options = {"tools": ["calculator", fail], "tool_timeout": 0.5, "max_tool_result_length": 100}
    rollouts, _ = played([list(faults), call(expression="6*7"), "42"], len(faults), max_seq_length=4000, **options)
    over.set()
    for rollout, message in zip(rollouts, faults.values(), strict=True):
        assert message in rollout.messages[1]["content"]
        assert rollout.messages[3]["content"] == rollout.text == "42"
        assert rollout.token_ids.count(2) == 5  # one end token for each message, and none from a result
    assert [rollout.calls[0] for rollout in rollouts[2:5]] == [(None, True), ("calculator", True), ("calculator", True)]


def test_the_tools_of_a_batch_run_together(played):
    plain, awaited = threading.Barrier(3), asyncio.Barrier(3)

    def meet() -> int:
        """Wait for the others."""
        return plain.wait(20)

    async def gather() -> int:
        """Wait for the others."""
        return await awaited.wait()

    rollouts, _ = played([call("meet"), call("gather"), "Done."], 3, tools=[meet, gather], tool_timeout=20)
    assert [sorted(rollout.messages[n]["content"] for rollout in rollouts) for n in (1, 3)] == [["0", "1", "2"]] * 2


def test_each_rollout_has_its_own_environment_and_the_last_call_still_counts(played):
    script = [[call("add", step=1), call("add", step=10), "No."], call("add", step=2)]
    rollouts, _ = played(script, 3, tools=[], environment=Counter, max_turns=2)
    assert [(each.environment_reward, each.out_of_turns) for each in rollouts] == [(3, True), (12, True), (0, False)]
    assert all(rollout.turns[-1].sampled for rollout in rollouts)


def test_an_episode_that_runs_out_of_room_is_cut_off(played):
    limits = {"max_completion_length": 20, "max_seq_length": 150, "max_turns": 50}
    (rollout,), _ = played(["Hello."] * 50, tools=[], environment=Endless, **limits)
    assert (rollout.cut_off, rollout.out_of_turns) == (True, False)
    assert 80 < len(rollout.prompt_ids + rollout.token_ids) <= 150


def test_any_turn_can_be_read(keys):
    codec = PromptCodec(
        chat_tokenizer(templates.qwen2_5_chat_template, *CHATML), load_config(**keys(tools="calculator"))
    )
    call_parser, context = ToolCallParser(codec, (codec.tokenizer.eos_token_id,)), codec.encode([ASKED])[0]
    parts = ["<tool_call>", "</tool_call>", '{"name":', '"a"', ',"arguments":', "{}", "[1]", "}", "null", "\n", "7"]

    @given(st.lists(st.sampled_from(parts), min_size=1).map("".join))
    def check(text):
        message, is_call = call_parser.read(context, codec.tokenizer.encode(text), text)
        assert isinstance(message["content"], str)
        assert is_call == ("</tool_call>" in text) or is_call == bool(message.get("tool_calls"))
        assert all(each["function"].keys() >= {"name", "arguments"} for each in message.get("tool_calls", ()))

    check()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tools": ["calculater"]}, "Did you mean calculator"),
        ({"tools": ["calculator"] * 2}, "two tools are called calculator"),
        ({"tools": [lambda x: x]}, "lambda cannot be described"),
        ({"environment": "calculator"}, "not a class with a reset method"),
        ({"max_turns": 3}, "Set tools, environment or agent"),
        ({"recipe": "sft", "tools": ["calculator"]}, "tools"),
    ],
)
def test_bad_settings(keys, overrides, message):
    with pytest.raises(InputError, match=message):
        load_toolbox(load_config(**keys(**overrides)))

"""Tool calls as each family of models writes them."""

import json
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl import chat_template_utils as templates

from conf_train import load_config
from grpokit.errors import UserCodeError
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.tool_call_parser import ToolCallParser
from tests.rollout.test_episodes import ASKED, CHATML, call, chat_tokenizer
from tests.rollout.test_episodes import played as played
from tests.tiny import read_lines

FAMILIES = {
    "Qwen2.5": (templates.qwen2_5_chat_template, *CHATML),
    "Qwen3": (templates.qwen3_chat_template, *CHATML),
    "Qwen3.5": (templates.qwen3_5_think_chat_template, *CHATML),
    "GLM-4.5": (templates.glm4moe_chat_template, "<|user|>", "<|assistant|>", "<|observation|>"),
}


def tool_with(signature, calls):
    names = {"calls": calls}
    exec(f"{signature}:\n    calls.append(dict(locals()))\n    return 'Done.'", names)
    tool = names[signature[4:].partition("(")[0]]
    tool.__doc__ = "Try.\n\nArgs:\n" + "".join(f"    {name}: It.\n" for name in tool.__code__.co_varnames)
    return tool


def test_each_case_runs_its_calls_with_their_arguments(shared, played):
    for case in read_lines(shared / "cases/tool_calls.jsonl"):
        ran, tokenizer = [], chat_tokenizer(*FAMILIES[case["family"]])
        keys = {"tools": [tool_with(case["tool"], ran)], "max_seq_length": 4000, "max_completion_length": 600}
        (rollout,), _ = played([case["reply"], "Bye."], tokenizer=tokenizer, **keys)
        assert [each["function"] for each in rollout.messages[0].get("tool_calls", ())] == case["calls"], case["kind"]
        assert json.dumps(ran) == json.dumps([each["arguments"] for each in case["calls"]])


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_template_writes_is_read_back(keys, family):
    tool = tool_with("def f(text: str, on: bool, size: float, names: list[str]) -> str", [])
    codec = PromptCodec(chat_tokenizer(*FAMILIES[family]), load_config(**keys(tools=[tool])))
    call_parser, asked = ToolCallParser(codec, (codec.tokenizer.eos_token_id,)), codec.render(ASKED)
    texts = st.lists(st.sampled_from(["3.10", "true", "null", " ", "\n", '"', "{}", "é", "[1]"])).map("".join)
    arguments = {"text": texts, "on": st.booleans(), "size": st.sampled_from([0.5, -3.0]), "names": st.lists(texts)}

    @given(st.lists(st.fixed_dictionaries(arguments), min_size=1, max_size=3))
    def check(all_arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in all_arguments]
        reply = {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": call("f", text="draft")}
        said = codec.render([*ASKED, reply], whole=True).removeprefix(asked)
        context, ids = (codec.tokenizer.encode(text, add_special_tokens=False) for text in (asked, said))
        assert call_parser.read(context, ids, codec.decode(context, ids))[0]["tool_calls"] == calls

    check()


def test_a_model_with_no_format_of_its_own_may_draft_and_make_several_calls(played):
    said = f"<think>{call(expression='1')} No.</think>{call(expression='2')}\n{call(expression='3')} So it is 4."
    (rollout,), sampler = played([said, "Bye."], max_seq_length=4000, max_completion_length=600)
    assert [message["content"] for message in rollout.messages[1:]] == ["2", "3", "Bye."]
    assert sampler.codec.tokenizer.decode(rollout.turns[0].token_ids) == said.removesuffix(" So it is 4.")


def test_rewards_get_a_tools_list_as_a_list_and_the_model_as_text(played):
    def rows() -> list[tuple]:
        """Look."""
        return [("a", 1)]

    (rollout,), sampler = played([call("rows"), "Bye."], tools=[rows])
    assert rollout.messages[1]["content"] == [["a", 1]]
    assert '[["a", 1]]' in sampler.codec.tokenizer.decode(rollout.token_ids)


def test_a_tool_that_sets_a_signal_handler_stops_the_run_with_the_cause(played):
    def slow() -> str:
        """Wait."""
        signal.signal(signal.SIGALRM, print)

    with pytest.raises(UserCodeError, match=r"slow sets a signal handler \(.*test_calls.py, line.*tool_timeout"):
        played([call("slow"), "Bye."], tools=[slow])

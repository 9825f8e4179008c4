"""Every part of a message reaches the model, or its row is refused with the field's name."""

import json
import re
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import chat_template_utils as templates

from conf_train import load_config
from grpokit import InputError
from grpokit.data.dataset import load_dataset, to_problems
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.dropped_fields import whole_rows
from grpokit.tokens.examples import conversation_examples, side_example
from tests.rollout.test_episodes import CHATML, LLAMA, chat_tokenizer
from tests.tiny import make_tokenizer, read_lines, write_lines

TOKENIZERS = {
    "plain": make_tokenizer,
    "Qwen2.5": lambda: chat_tokenizer(templates.qwen2_5_chat_template, *CHATML),
    "Qwen3": lambda: chat_tokenizer(templates.qwen3_chat_template, *CHATML),
    "Llama 3.1": lambda: chat_tokenizer(templates.llama3_1_chat_template, *LLAMA),
    "gpt-oss": lambda: chat_tokenizer(templates.gptoss_chat_template, "<|return|>", "<|call|>", "<|end|>"),
}


def trained(row, recipe, form, folder, tokenizer, **keys):
    """Return all the text that the model gets of a row, and the part of it that is learnt."""
    path = folder / f"rows.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    else:
        path.write_text(json.dumps([row], indent=1) if form == "json" else json.dumps(row))
    config = load_config(model_name="m", train_data_path=str(path), recipe=recipe, **keys)
    codec = PromptCodec(tokenizer, config)
    (read,) = whole_rows(codec, to_problems(load_dataset(str(path), config)), config)
    if recipe == "grpo":
        return codec.render(read["prompt"]), ""
    sides = [side_example(codec, read["prompt"], read[side]) for side in ("chosen", "rejected") if side in read]
    examples = sides or conversation_examples(codec, read)
    return [tokenizer.decode([i for each in examples for i in each[key] if i >= 0]) for key in ("input_ids", "labels")]


@pytest.mark.parametrize("model", ["plain", "Qwen2.5", "Qwen3"])
def test_each_case(shared, tmp_path, model):
    for case in read_lines(shared / "cases/conversations.jsonl"):
        seen, learnt = trained(case["row"], case["recipe"], case.get("format", "jsonl"), tmp_path, TOKENIZERS[model]())
        assert [text for text in case["must_reach_the_model"] if text not in seen] == [], case["kind"]
        if "several messages" in case["kind"]:
            assert ("North Quay" in learnt, "3.2 m" in learnt, "three metres" in learnt) == (True, False, True)


@st.composite
def rows(draw):
    """Draw a recipe and a row for it, with a marker of its own in each text."""
    marks = (f"mark{number}x" for number in count())

    def said(role, **fields):
        return {"role": role, "content": next(marks), **fields}

    def replies(thinks):
        """Those that are not learnt have no thinking, which a template may drop from earlier turns."""
        thought = (
            draw(st.sampled_from([None, "thinking", "reasoning", "reasoning_content", "notes"])) if thinks else None
        )
        turns, function = [], {"name": next(marks), "arguments": {next(marks): next(marks)}}
        match draw(st.sampled_from([None, "tool_calls", "function_call"])):
            case "tool_calls":
                turns = [said("assistant", tool_calls=[{"type": "function", "function": function}]), said("tool")]
            case "function_call":
                turns = [said("assistant", function_call=function), said("function")]
        if turns and draw(st.booleans()):
            turns[0]["content"] = None
        return [*turns, said("assistant", **{thought: next(marks)} if thought else {})]

    prompt = [said("system")] * draw(st.booleans())
    prompt += [said("user"), *replies(False)] * draw(st.booleans()) + [said("user")]
    first, second = replies(True), replies(True)
    sharegpt = [{"from": who, "value": next(marks)} for who in ("human", "gpt")]
    layouts = [
        ("grpo", {"prompt": prompt, "answer": "1"}),
        ("sft", {"messages": prompt + first}),
        ("sft", {"messages": prompt + first, "system": next(marks), "history": [[next(marks), next(marks)]]}),
        ("sft", {"prompt": prompt, "completion": first}),
        ("sft", {"conversations": sharegpt, "system": next(marks)}),
        ("sft", {name: next(marks) for name in ("instruction", "input", "output", "system")}),
        ("dpo", {"prompt": prompt, "chosen": first, "rejected": second}),
        ("dpo", {"chosen": prompt + first, "rejected": prompt + second, "system": next(marks)}),
        ("dpo", {"messages": prompt + first, "rejected_response": next(marks)}),
        ("dpo", {"input": {"messages": prompt}, "preferred_output": first, "non_preferred_output": second}),
    ]
    recipe, row = draw(st.sampled_from(layouts))
    tool = {
        "name": next(marks),
        "description": next(marks),
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "-"}}},
    }
    return recipe, row | draw(
        st.sampled_from([{}, {"functions": [tool]}, {"tools": [{"type": "function", "function": tool}]}])
    )


@pytest.mark.parametrize("model", TOKENIZERS)
def test_each_marker_is_in_the_trained_text_or_the_row_is_refused(tmp_path, model):
    tokenizer, outcomes = TOKENIZERS[model](), []

    @settings(max_examples=80)
    @given(rows(), st.sampled_from(["jsonl", "json", "parquet"]))
    def check(drawn, form):
        try:
            seen, _ = trained(drawn[1], drawn[0], form, tmp_path, tokenizer)
        except InputError as error:
            outcomes.append(str(error))
        else:
            outcomes.append(None)
            assert [mark for mark in re.findall(r"mark\d+x", json.dumps(drawn[1])) if mark not in seen] == []

    check()
    causes = "the field notes" + ("|the content of|content field" if model in ("Llama 3.1", "gpt-oss") else "")
    assert [each for each in outcomes if each and not re.search(causes, each)] == []
    assert outcomes.count(None) > len(outcomes) / 3


def test_a_field_that_the_user_names_may_be_left_out(tmp_path):
    row = {
        "messages": [{"role": "user", "content": "Hi.", "language": "English"}, {"role": "assistant", "content": "Ho."}]
    }
    assert "Ho." in trained(row, "sft", "jsonl", tmp_path, make_tokenizer(), ignore_fields="language")[1]
    with pytest.raises(InputError, match=r"line 1: a message has the field language.*ignore_fields"):
        load_dataset(
            path := write_lines(tmp_path / "a.jsonl", [row]),
            load_config(model_name="m", train_data_path=path, recipe="sft"),
        )

"""Each engine holds a random model to a form."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import qwen3_chat_template

from conf_train import load_config
from grpokit.engines.generate import GenerateEngine
from grpokit.engines.grammar import Grammar, GrammarMatcher
from grpokit.engines.native import NativeEngine
from grpokit.engines.output_constraints import OutputConstraint, write_grammar
from grpokit.tokens.chat_template import PromptCodec
from tests.rollout.scripted import sampler_for
from tests.tiny import make_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "required": ["n"],
    "additionalProperties": False,
}
SCHEMA["$defs"] = {"n": {"type": "integer", "minimum": 0, "maximum": 999}}
TOOLS = [{"name": "add", "parameters": SCHEMA}, {"name": "look"}]
ADD, LOOK = (
    f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>"
    for n, a in (("add", {"n": 7}), ("look", {}))
)


@pytest.mark.parametrize("engine", ["native", "static", "hf"])
def test_replies_fit_the_schema_and_keep_the_models_own_logprobs(keys, engine):
    sampler = sampler_for(keys())
    model, codec = sampler.model, sampler.codec
    sampler.engine = GenerateEngine(model, 0) if engine == "hf" else NativeEngine(model, engine == "static")
    grammar = Grammar(write_grammar(OutputConstraint(SCHEMA), codec, False), codec.tokenizer)
    prompts, numbers = [[1, 40, 50]] * 6 + [[1, 60]] * 6, set()
    for prompt, done in zip(
        prompts, sampler.generate(prompts, replace(sampler.sampling, grammar=grammar)), strict=True
    ):
        numbers.add(json.loads(sampler.text(prompt, done.token_ids))["n"])
        with torch.no_grad():
            plain = model(input_ids=torch.tensor([prompt + done.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = plain.log_softmax(-1)[range(len(plain)), done.token_ids]
        torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=1e-4, rtol=0)
    assert len(numbers) > 3
    assert numbers <= set(range(1000))


def allows(form, text, tags_are_tokens=False, is_thinking=False):
    tokenizer = make_tokenizer(chat_template=qwen3_chat_template)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"] if tags_are_tokens else [])
    codec = PromptCodec(tokenizer, load_config(model_name="m", train_data_path="d"))
    guide = GrammarMatcher(Grammar(write_grammar(form, codec, is_thinking), tokenizer), (2,))
    ids, logits = [*tokenizer.encode(text), 2], torch.zeros(1, 400)
    return not any(guide.forbidden([ids[:place]], logits)[0, token] for place, token in enumerate(ids))


@pytest.mark.parametrize("tags_are_tokens", [False, True])
@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (
            OutputConstraint(None, TOOLS),
            [ADD, f"{ADD}\n{LOOK}", f"<think>\nHm.\n</think>\n\n{LOOK}"],
            ["Hi.", ADD.replace("7", "-7")],
        ),
        (OutputConstraint(None, TOOLS, has_one_call=True), [ADD], [f"{ADD}\n{LOOK}"]),
        (OutputConstraint(None, TOOLS, allows_text=True), ["Hi.", f"So: {ADD}"], [f"So: {ADD.replace('add', 'sum')}"]),
        (OutputConstraint(SCHEMA, TOOLS), ['{"n": 7}', ADD, '<think>Hm.</think>{"n": 7}'], ['{"n": 7', '{"m": 7}']),
    ],
)
def test_a_form_allows_what_it_says(form, good, bad, tags_are_tokens):
    assert [text for text in good + bad if allows(form, text, tags_are_tokens)] == good


@settings(max_examples=15)
@given(st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126), min_size=1, max_size=8))
def test_a_tool_may_have_any_name(name):
    call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': {}})}\n</tool_call>"
    assert allows(OutputConstraint(None, [{"name": name}]), f"Hm.</think>{call}", is_thinking=True)

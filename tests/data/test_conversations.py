import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from conf_train import load_config
from grpokit import AnswerFormat, InputError
from grpokit.data.dataset import load_dataset
from grpokit.data.images import embedded, image_info
from grpokit.rollout.sampler import make_sampling
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import conversation_examples, text_examples, token_weights
from grpokit.tokens.token_ids import IGNORED
from tests.recipes.keys import write_rows
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer

FORMAT = AnswerFormat()
CALL = {"name": "find", "arguments": {"city": "Oslo"}}
TOOL = {"name": "find", "parameters": {"type": "object"}}
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
    "tools": json.dumps([TOOL]),
}
OPENAI = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"city": "Oslo"}'}}]},
        {"role": "tool", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def config(recipe="sft", **keys):
    return load_config(model_name="m", train_data_path="d", recipe=recipe, **keys)


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **keys: list(load_dataset(write_rows(tmp_path / "d.jsonl", rows), config(**keys)))


@pytest.fixture(scope="module")
def codec():
    return PromptCodec(make_tokenizer(), config())


def learnt(row, template=CHAT_TEMPLATE):
    """For each example, its text and the part of it that is learnt."""
    tokenizer = make_tokenizer(chat_template=template)
    examples = conversation_examples(PromptCodec(tokenizer, config()), row)
    return [
        (tokenizer.decode(e["input_ids"]), tokenizer.decode([t for t in e["labels"] if t != IGNORED])) for e in examples
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Half of 48?", "answer": "It is 48/2 = <<48/2=24>>24.\n#### 24"},
        {"question": "Half of 48?", "reasoning": "It is 48/2 = 24.", "answer": 24},
        {"problem": "Half of 48?", "solution": "It is 48/2 = 24.", "answer": "24"},
        {"instruction": "Half of 48?", "output": FORMAT.write("It is 48/2 = 24.", "24")},
    ],
)
def test_a_worked_solution_is_written_in_the_format_under_its_instruction(read, row):
    (found,) = read(row)
    assert (found["prompt"][0]["content"], found["answer"]) == (FORMAT.instruction, "24")
    assert found["completion"][0]["content"] == FORMAT.write("It is 48/2 = 24.", "24")


def test_all_of_gsm8k_becomes_the_format(shared):
    rows = load_dataset(shared / "data/gsm8k/test.jsonl", config())
    assert all(
        FORMAT.answers(text := row["completion"][0]["content"]) == [row["answer"]] and "<<" not in text for row in rows
    )


def test_a_chat_gets_no_format_instruction_and_only_its_replies_are_learnt(read):
    row = {
        "instruction": "Sum",
        "input": "1 2",
        "output": "#### Result\nThe sum of the two is 3.",
        "history": [["Hi", "Hello"]],
    }
    ((text, replies),) = learnt(*read(row))
    assert text.startswith("<s>user: Hi</s>assistant: Hello</s>user: Sum\n1 2</s>")
    assert replies == f" Hello</s> {row['output']}</s>"


def test_worked_examples_in_the_prompt_are_not_learnt(read):
    (row,) = read(
        {"question": "Q", "answer": "So.\n#### 1"}, examples=[{"question": "E", "reasoning": "r", "answer": 2}]
    )
    assert [replies for _, replies in learnt(row)] == [f" {FORMAT.write('So.', '1')}</s>"]


@pytest.mark.parametrize("row", [SHAREGPT, OPENAI])
def test_tool_calls_reach_a_template_that_knows_them_and_are_spelt_out_for_one_that_does_not(read, row):
    found = read(row, {"messages": OPENAI["messages"][:1] + OPENAI["messages"][3:]})[0]
    ((text, replies),) = learnt(found)
    assert json.dumps([TOOL]) in text
    assert "user: <tool_response>\nwet" in text
    assert replies == f" <tool_call>\n{json.dumps(CALL)}\n</tool_call></s> Yes.</s>"
    knowing = "{{ tools[0].function.name }}" + CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content or m.tool_calls[0].function.arguments.city }}"
    )
    assert learnt(found, knowing) == [
        ("find<s>user: Rain?</s>assistant: Oslo</s>tool: wet</s>assistant: Yes.</s>", " Oslo</s> Yes.</s>")
    ]


def test_a_template_that_rewrites_earlier_replies_or_none_at_all_gives_an_example_for_each_reply(read):
    (row,) = read({"instruction": "B", "output": "two", "history": [["A", "one"]]})
    forgetful = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '-' }}")
    assert [replies for _, replies in learnt(row, forgetful)] == [" one</s>", " two</s>"]
    assert [replies for _, replies in learnt(row, None)] == ["one</s>", "two</s>"]


def test_the_layouts_of_a_pair_read_alike(read):
    user, yes, no = (
        {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "y"), ("assistant", "n")]
    )
    rows = read(
        {"chosen": [user, yes], "rejected": [user, no]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: y", "rejected": "\n\nHuman: Q\n\nAssistant: n"},
        {"prompt": "Q", "chosen": "y", "rejected": "n"},
        {"prompt": [user], "chosen": [yes], "rejected": [no]},
        {"prompt": "Q", "chosen": [user, yes], "rejected": [user, no]},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "y"}, "rejected": no},
        recipe="dpo",
    )
    assert all((row["prompt"], row["chosen"], row["rejected"]) == ([user], [yes], [no]) for row in rows)


@pytest.mark.parametrize(
    ("recipe", "row", "message"),
    [
        ("sft", {"messages": [{"role": "user", "content": "Q"}]}, "does not end with a reply"),
        ("sft", {"instruction": "Q", "output": " "}, "does not end with a reply"),
        ("sft", {"messages": [{"role": "bot", "content": "Q"}]}, "role 'bot' is not known"),
        ("sft", SHAREGPT | {"tools": "[{"}, "a tool is not valid JSON"),
        ("dpo", {"question": "Q", "answer": 1}, "set pair_source: rollouts"),
        ("pretrain", {"body": "Q"}, "Set text_column"),
    ],
)
def test_a_bad_row_is_explained(read, recipe, row, message):
    with pytest.raises(InputError, match=f"d.jsonl, line 1: .*{message}"):
        read(row, recipe=recipe)


WORDS = st.sampled_from(
    "role content from value user assistant function_call name type text tool_calls function x".split()
)
VALUES = st.recursive(
    WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
COLUMNS = st.sampled_from(
    "messages prompt instruction output completion answer chosen rejected tools history system".split()
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([{}, SHAREGPT, {"prompt": "Q", "chosen": "y", "rejected": "n"}]),
    st.dictionaries(COLUMNS, VALUES, max_size=3),
    st.sampled_from(["sft", "dpo"]),
)
def test_any_row_reads_or_is_refused_clearly(read, base, changes, recipe):
    with contextlib.suppress(InputError):
        assert all(row["prompt"] for row in read(base | changes | {"id": "x"}, recipe=recipe))


def test_a_weight_reaches_every_token_of_its_text():
    tokenizer = make_tokenizer()
    ids = tokenizer("ab 日 cd")["input_ids"]
    weights = token_weights(tokenizer, ids, lambda text: [5.0 if letter == "日" else 1.0 for letter in text])
    assert tokenizer.decode([token for token, weight in zip(ids, weights, strict=True) if weight == 5]) == "日"


@given(st.text("ab 1\n", min_size=1, max_size=60), st.integers(2, 20))
def test_the_pieces_of_a_document_learn_each_token_once(codec, text, limit):
    pieces = text_examples(codec, text, limit)
    assert [token for piece in pieces for token in piece["labels"][1:]] == [*codec.tokenizer(text)["input_ids"], 2]
    assert max(len(piece["input_ids"]) for piece in pieces) <= limit


def test_a_template_that_drops_reasoning_from_every_reply_cannot_keep_it_from_being_learnt(read):
    (row,) = read({"question": "Q", "answer": "So.\n#### 1"}, reasoning_tag="think")
    dropping = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant:", "assistant:<think>\n"
    )
    assert learnt(row, dropping)[0][1] == "So.\n</think>\n<answer>\n1\n</answer></s>"


def test_the_token_that_closes_a_reply_ends_sampling_although_a_base_model_does_not_know_it():
    tokenizer = make_tokenizer(chat_template=CHAT_TEMPLATE.replace("eos_token", "pad_token"))
    assert 0 in make_sampling(config(), make_model(), tokenizer).end_tokens


def test_examples_and_replies_of_weight_0_are_not_learnt_beside_a_rows_own_system_prompt(read):
    said = [("system", "S"), ("user", "A"), ("assistant", "one"), ("user", "B"), ("assistant", "two")]
    messages = [{"role": role, "content": text, "weight": int(text != "one")} for role, text in said]
    (row,) = read({"messages": messages}, examples=[{"question": "E", "reasoning": "r", "answer": 2}])
    assert [replies for _, replies in learnt(row)] == [" two</s>"]


def test_a_long_answer_keeps_its_solution_and_an_inline_image_is_not_dropped(read):
    (row,) = read({"problem": "Q", "solution": "So.", "answer": "x^3 + 3x - 6"})
    assert row["completion"][0]["content"] == FORMAT.write("So.", "x^3 + 3x - 6")
    asked = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": (url := embedded(Image.new("RGB", (2, 3))))}}],
    }
    (row,) = read({"messages": [asked, {"role": "assistant", "content": "y"}]}, vision=True)
    assert image_info(*row["prompt"][0]["images"]) == image_info(url)

"""What the model is shown, and what the rewards are shown, with a thinking template and special tags."""

from statistics import fmean

import pytest
from trl.chat_template_utils import qwen3_chat_template

from conf_train import load_config
from grpokit.tokens.chat_template import PromptCodec
from tests.tiny import make_model, make_tokenizer, read_lines, write_lines

QWEN3 = qwen3_chat_template.replace("<|im_end|>", "</s>").replace("<|im_start|>", "<s>")
OPENS = "{% for m in messages %}{{ m.content }}|{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}"
ASKED = [{"role": "user", "content": "2+5?"}]


def thinker(template=QWEN3):
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return tokenizer


def codec_of(template):
    return PromptCodec(thinker(template), load_config(model_name="m", train_data_path="d"))


def test_it_learns_from_a_format_reward(train, tmp_path):
    tokenizer, model = thinker(), make_model("qwen3", vocab_size=386)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    spoken = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "7"])  # so that chance finds the format
    run = train(
        model_name=str(tmp_path / "model"),
        reward_funcs=["think_format_reward_func"],
        suppress_tokens=[token for token in range(386) if token not in spoken],
        **{"max_completion_length": 3, "num_generations": 32, "per_device_train_batch_size": 32, "max_steps": 12},
    )
    rewards = [row["reward"] for row in read_lines(run / "metrics.jsonl")]
    assert rewards[0] < 0.1
    assert fmean(rewards[-2:]) > 0.4


def test_only_end_and_padding_tokens_are_left_out_of_the_text():
    codec = codec_of(QWEN3)
    ids = codec.tokenizer.encode("<think>a</think><pad>b</s>", add_special_tokens=False)
    assert codec.decode([], ids) == "<think>a</think>b"


@pytest.mark.parametrize(
    ("template", "begun", "ending", "seen"),
    [
        (QWEN3, "Let me see:", "assistant\nLet me see:", "Let me see:"),
        (QWEN3, "<think>\n", "assistant\n<think>\n", "<think>\n"),
        (QWEN3, "<think>\nSo", "assistant\n<think>\nSo", "<think>\nSo"),
        (OPENS, "So", "|<think>\nSo", "<think>\nSo"),
        (OPENS, "<think>", "|<think>\n", "<think>\n"),
    ],
)
def test_a_begun_reply_is_continued(template, begun, ending, seen):
    codec, prompt = codec_of(template), [*ASKED, {"role": "assistant", "content": begun}]
    assert codec.render(prompt).endswith(ending)
    assert codec.begun_text(prompt) + codec.decode(codec.encode([prompt])[0], []) == seen


def test_rewards_see_the_begun_text(train, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "<answer>"}]} for n in "12"
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    run = train(
        train_data_path=data,
        max_steps=1,
        reward_funcs=[lambda completions: [c[0]["content"].startswith("<answer>") for c in completions]],
    )
    assert read_lines(run / "metrics.jsonl")[0]["reward"] == 1


def test_a_system_turn_that_the_template_skips_joins_the_question():
    codec = codec_of("{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}")
    assert codec.render([{"role": "system", "content": "Use tags."}, *ASKED]) == "[Use tags.\n\n2+5?]"

import pytest
from tokenizers.processors import TemplateProcessing

from conf_train import load_config
from grpokit.checks.data_checks import check_format
from grpokit.tokens.chat_template import PromptCodec
from tests.tiny import CHAT_TEMPLATE, make_tokenizer, write_lines

CONFIG = load_config(model_name="m", train_data_path="d")
MESSAGES = [{"role": "system", "content": "Count."}, {"role": "user", "content": "Two?"}]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
@pytest.mark.parametrize("prompt", [MESSAGES, "Two?", "<s>Two?"])
def test_the_beginning_of_sequence_token_comes_once(template, prompt):
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    (ids,) = PromptCodec(tokenizer, CONFIG).encode([prompt])
    assert (ids[0], ids.count(1)) == (1, 1)
    assert "Two?" in tokenizer.decode(ids)


def test_a_template_with_no_system_role_still_gets_the_instruction():
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT_TEMPLATE
    assert (
        PromptCodec(make_tokenizer(chat_template=template), CONFIG).render(MESSAGES)
        == "<s>user: Count.\n\nTwo?</s>assistant:"
    )


def test_a_template_that_opens_think_is_taken_into_account():
    codec = PromptCodec(make_tokenizer(chat_template=CHAT_TEMPLATE + "{{ '<think>\n' }}"), CONFIG)
    prompt, completion = codec.encode([MESSAGES, "a\n</think>"])
    assert codec.decode(prompt, completion) == "<think>\na\n</think>"
    (finding,) = check_format(
        CONFIG, codec, [], [{"prompt": [{"role": "user", "content": CONFIG.answer_format.instruction}], "answer": "1"}]
    )
    assert "Set reasoning_tag: think" in finding.message


def test_a_run_tokenises_each_row_once_before_its_first_step(train, monkeypatch, tmp_path):
    rendered, render = [], PromptCodec.render
    monkeypatch.setattr(PromptCodec, "render", lambda *args: rendered.append(render(*args)) or rendered[-1])
    train(
        train_data_path=write_lines(
            tmp_path / "rows.jsonl", [{"question": f"Once {n}", "answer": n} for n in range(300)]
        )
    )
    assert 300 <= sum("Once" in text for text in rendered) < 400

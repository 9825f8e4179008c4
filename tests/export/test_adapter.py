"""The saved adapter, as plain PEFT and a later run see it."""

import io
import re

import pytest

from conf_train import load_config
from grpokit.cli.main import main
from grpokit.models.source import read_tokenizer
from grpokit.tokens.chat_template import PromptCodec
from tests.tiny import read_lines

PROMPT = {"system_prompt": "Count {{ well }}.", "examples": [{"question": "One?", "answer": "1"}]}


@pytest.mark.parametrize("more", [{}, {"full_finetuning": True}])
def test_the_code_on_its_card_gives_the_replies_of_chat(train, monkeypatch, capsys, more):
    run = train(**PROMPT, **more, eval_fraction=0.1)
    card = (run / "adapter/README.md").read_text()
    assert "held-out" in card
    assert "More Information Needed" not in card
    for question in ("What is 2 and 3?", "Name a colour."):
        scope = {"folder": str(run / "adapter"), "question": question}
        exec(re.search(r"(?s)```python\n(.*?)```", card)[1], scope)
        asked = scope["tokenizer"].decode(scope["inputs"]["input_ids"][0])
        assert (asked.count("Count {{ well }}."), asked.count("One?")) == (1, 1)
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(question))
        with monkeypatch.context() as patch:
            patch.setattr("grpokit.cli.chat.printable", str)
            main(["chat", str(run)])
        said = capsys.readouterr().out.removesuffix("\n\n").removesuffix(" [cut off]")
        assert said
        assert scope["reply"].startswith(said)  # this model has end tokens that are text, and PEFT shows the last


@pytest.mark.parametrize("more", [{}, {"full_finetuning": True}])
def test_a_run_that_goes_on_from_it_has_only_its_own_prompt(train, tmp_path, more):
    saved = str(train(**PROMPT, **more) / "adapter")
    start = {"model_name" if more else "init_adapter": saved}
    later = train(**start, **more, system_prompt="Add.", output_dir=str(tmp_path / "later"))
    assert read_lines(later / "samples.jsonl")[0]["prompt"][0]["content"] == "Add."
    template = (later / "adapter/chat_template.jinja").read_text()
    assert ("Add." in template, "Count" in template) == (True, False)
    config = load_config(later / "config.yaml")
    assert "Count" not in PromptCodec(read_tokenizer(config), config).render([{"role": "user", "content": "Hi"}])

"""Unsloth's GPU code with its compiling on, on a simulated GPU."""

import json
import sys

import pytest
import torch

from tests.recipes.keys import write_rows
from tests.stack.test_unsloth_gpu import launch
from tests.tiny import make_tokenizer, read_lines, save_model, settings


@pytest.mark.slow
def test_compiled_layers_with_checkpointing_pack_and_give_the_gradient_of_plain_ones(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen3_moe", vocab_size=400)
    make_tokenizer(chat_template="{{ bos_token }}{{ messages[-1].content }}").save_pretrained(model)
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": n} for n in range(4)])
    keys = settings(model, tmp_path, train_data_path=rows, max_steps=1, gradient_checkpointing=True, simulate="fixed")
    launch([sys.executable], [keys | {"output_dir": str(tmp_path / "plain"), "padded": True}], tmp_path)
    monkeypatch.setenv("SIMULATE_COMPILING", "1")
    monkeypatch.setenv("UNSLOTH_COMPILE_LOCATION", str(tmp_path / "cache"))
    launch([sys.executable], [keys | {"output_dir": str(tmp_path / "compiled")}], tmp_path)

    assert json.loads((tmp_path / "compiled.json").read_text())["graphs"] > 0
    assert json.loads((tmp_path / "compiled/run.json").read_text())["proofs"]["packed gradient"]["passed"]
    plain, compiled = (read_lines(tmp_path / name / "metrics.jsonl")[0]["grad_norm"] for name in ("plain", "compiled"))
    assert plain > 0
    torch.testing.assert_close(compiled, plain, rtol=0.05, atol=0)  # Unsloth loads this family in 16 bits

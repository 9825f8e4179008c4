"""`grpokit export` and `grpokit chat`, with plain transformers and real llama.cpp as the judges."""

import io
import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from grpokit.cli.main import main
from grpokit.console import printable
from grpokit.export.gguf_file import write_gguf
from grpokit.export.llama_cpp import serving
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, save_model

SYSTEM = 'Count {{ 7 * 7 }} "é" {% raw %} \\n """\nPARAMETER seed 1'
EXAMPLE = {"question": "One?", "reasoning": "Yes.", "answer": "1"}
PROMPTED = {"system_prompt": SYSTEM, "examples": [EXAMPLE], "eval_fraction": 0.02}
ASKED = [{"role": "user", "content": "Two?"}]
RENDERED = (
    f"<s>system: {SYSTEM}</s>user: One?</s>assistant: <reasoning>\nYes.\n</reasoning>\n<answer>\n1\n</answer></s>"
    "user: Two?</s>assistant:"
)


def export(run, capsys, *flags):
    capsys.readouterr()
    main(["export", str(run), "--out", str(run.parent / "out"), "--overwrite", *flags])
    return run.parent / "out", capsys.readouterr()


def test_a_merged_model_has_the_adapters_logits_and_carries_its_prompt(train, tiny_model, capsys):
    run = train(**PROMPTED)
    out, printed = export(run, capsys, "--format", "merged")
    assert "next token at 100.0% of" in printed.out
    assert "warning" not in printed.err
    merged, ids = AutoModelForCausalLM.from_pretrained(out), torch.arange(30)[None]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run / "adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged.dtype, merged.generation_config.eos_token_id) == (torch.float32, [2, *range(100, 130)])
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True) == RENDERED
    card = (out / "README.md").read_text()
    assert all(
        part in card
        for part in (
            SYSTEM,
            "**No better than guessing",
            "ordinary questions",
            "| accuracy | 0.0% | 0.0% |",
            printed.out,
        )
    )
    assert str(Path(tiny_model).parent) not in card


def test_an_export_that_rounds_a_small_update_away_says_so(train, capsys):
    _, printed = export(train(learning_rate=1e-5), capsys, "--dtype", "bfloat16")
    assert float(re.search(r"difference is ([\d.]+)%", printed.out)[1]) > 20
    assert "wider" in printed.err.partition("warning: The export differs")[2]


@pytest.mark.parametrize("is_stored_quantised", [False, True])
def test_a_4_bit_runs_export_is_the_trained_model(train, tiny_model, tmp_path, capsys, is_stored_quantised):
    model = tiny_model
    if is_stored_quantised:
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        AutoModelForCausalLM.from_pretrained(model, quantization_config=bits).save_pretrained(model := tmp_path / "nf4")
        make_tokenizer().save_pretrained(model)
    out, printed = export(train(model_name=model, load_in_4bit=True), capsys)
    assert "next token at 100.0% of" in printed.out
    assert "difference is 0.0% of" in printed.out
    assert "quantization_config" not in (out / "config.json").read_text()


def test_an_export_that_is_another_model_fails_and_is_not_kept(train, tiny_model, tmp_path, capsys):
    run = train(load_in_4bit=True)
    with pytest.raises(SystemExit) as stop:
        export(run, capsys, "--base", tiny_model)
    assert (stop.value.code, list((tmp_path / "out").iterdir())) == (1, [])
    out, _ = export(run, capsys, "--base", tiny_model, "--accept_difference")
    assert (out / "model.safetensors").is_file()


def test_whoever_can_read_a_config_can_read_the_weights_beside_it(train, capsys, tmp_path):
    export(train(validation_rows=None), capsys)
    files = list(tmp_path.rglob("*.safetensors"))
    assert len(files) == 4
    assert {file.stat().st_mode for file in files} == {(tmp_path / "run/config.yaml").stat().st_mode}


def test_a_fully_trained_checkpoint_exports_without_the_runs_scores(train, capsys):
    run = train(full_finetuning=True, eval_fraction=0.02)
    main(["export", str(run / "checkpoint-2"), "--out", str(run.parent / "out")])
    assert "difference is 0.0% of the size of what training changed" in capsys.readouterr().out
    assert "no held-out score" in (run.parent / "out/README.md").read_text()


def test_the_template_repeats_ready_prompts_for_a_model_with_no_system_role(train, tmp_path, capsys):
    model = save_model(tmp_path / "strict")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    make_tokenizer(chat_template=refusal + CHAT_TEMPLATE).save_pretrained(model)
    own = {"role": "system", "content": "Mine."}
    rows = [{"prompt": [own, {"role": "user", "content": f"Q{n}"}], "answer": n} for n in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    out, _ = export(train(model_name=model, train_data_path=tmp_path / "rows.json", keep_prompts=True), capsys)
    rendered = AutoTokenizer.from_pretrained(out).apply_chat_template(ASKED, tokenize=False)
    assert rendered == "<s>user: Mine.\n\nTwo?</s>"


def test_what_would_be_lost_or_cannot_work_is_refused(train, refusal, tmp_path, monkeypatch):
    run = train(model_name=save_model(tmp_path / "gpt2", "gpt2"))
    command = ["export", str(run), "--out"]
    assert "is not empty" in refusal(main, [*command, str(tmp_path)])
    assert "holds a run, an adapter or the base" in refusal(main, [*command, str(tmp_path / "gpt2"), "--overwrite"])
    monkeypatch.setenv("PATH", "")
    gguf = [*command, str(tmp_path / "out"), "--format", "gguf"]
    assert "conda install -c conda-forge llama.cpp" in refusal(main, gguf)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert "its architecture is gpt2" in refusal(main, gguf)
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished"', '"interrupted"'))
    assert f"has not finished. Continue it, or end it with grpokit finish, or name {run}/checkpoint-2" in refusal(
        main, gguf
    )
    assert not (tmp_path / "out").exists()


LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_llama_cpp_gives_the_models_probabilities(program, tmp_path, architecture, options):
    program("llama-server")
    model, prompt = make_model(architecture, **options), list(range(200, 240))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5 if "norm" in name else -1, 1)
    write_gguf(model, make_tokenizer(), (2,), tmp_path / "m.gguf", torch.float32)
    with serving(tmp_path / "m.gguf", 256) as post:
        reply = post("/completion", prompt=prompt, n_predict=1, n_probs=5, temperature=0, grammar='root ::= "a"')
    best = reply["completion_probabilities"][0]["top_logprobs"]
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[[entry["id"] for entry in best]]
    assert [entry["logprob"] for entry in best] == pytest.approx(expected.tolist(), abs=0.02)


def test_a_quantised_gguf_carries_its_prompt(program, train, tmp_path, capsys):
    program("llama-quantize")
    model = Path(save_model(tmp_path / "one end"))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    tokenizer = make_tokenizer()
    partial = [token for token in range(384) if not tokenizer.decode([token]).isascii()]  # parts of characters
    out, printed = export(train(model_name=model, suppress_tokens=partial, **PROMPTED), capsys, "--format", "gguf")
    assert re.search(r"exact completion for [1-3] of 3 problems", printed.out)
    assert sorted(path.name for path in out.iterdir()) == ["Modelfile", "README.md", "model-q8_0.gguf"]
    with serving(out / "model-q8_0.gguf", 256) as post:
        assert post("/apply-template", messages=ASKED)["prompt"] == RENDERED
    commands = re.findall(r'^(\w+) (.*?""".*?"""|[^\n]*)$', (out / "Modelfile").read_text()[23:], re.S | re.M)
    assert [name for name, _ in commands[:5]] == ["TEMPLATE", "SYSTEM", "MESSAGE", "MESSAGE", "PARAMETER"]
    assert '{{ if eq .Role "user" }}{{ .Content }}{{ else if' in commands[0][1]
    assert commands[0][1].endswith('{{ end }}</s>assistant:"""')


@pytest.mark.parametrize("engine", ["native", "hf"])
def test_chat_streams_the_answer_that_evaluation_got(train, monkeypatch, engine):
    class Screen(io.StringIO):
        writes = 0

        def write(self, text):
            Screen.writes += bool(text.strip())
            return super().write(text)

    run = train(**PROMPTED, rollout_engine=engine)
    problem = max(json.loads((run / "eval_after.json").read_text())["problems"], key=lambda result: result["length"])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\n{problem['question']}\n"))
    monkeypatch.setattr("sys.stdout", screen := Screen())
    main(["chat", str(run)])
    assert screen.getvalue().startswith(printable(problem["completion"].rstrip("\ufffd")))
    assert Screen.writes > 2


def test_a_run_folder_cannot_grant_trust(train, refusal, tmp_path):
    model = Path(save_model(tmp_path / "pickled"))
    torch.save(make_model().state_dict(), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert "trust_remote_code" in refusal(main, ["chat", str(train(model_name=model, trust_remote_code=True))])

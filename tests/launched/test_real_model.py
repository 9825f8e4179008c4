"""The recipe on SmolLM2-135M."""

import subprocess
import sys

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf_train import load_config
from grpokit.cpu.bfloat16 import cast_frozen_layers_to_bfloat16
from grpokit.engines.engine_proofs import make_probes, prove_engine
from grpokit.engines.interface import Sampling
from grpokit.engines.native import NativeEngine
from grpokit.models.proofs import ProofError
from grpokit.tokens.chat_template import PromptCodec
from tests.tiny import ROOT, read_lines
from train_grpo import ModelTrainer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_config_from_an_unsloth_script_trains_unchanged(shared, tmp_path):
    (tmp_path / "shared").symlink_to(shared)
    (tmp_path / "work").mkdir()
    command = [
        sys.executable,
        ROOT / "train_grpo.py",
        "--config",
        shared / "cases/typical_config.yaml",
        "--max_steps",
        "2",
        "--max_completion_length",
        "24",
        "--warm_start=false",  # it would take minutes here
        "--validation_rows=2",
    ]
    done = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if not torch.cuda.is_available():
        assert "float16 needs a GPU" in done.stderr
        assert "paged_adamw_8bit needs a GPU" in done.stderr
    assert "raised from 1 to 6" in done.stderr
    assert "Warning" not in done.stderr
    assert all(
        row["sampling/sampling_logp_difference/mean"] < 0.02
        for row in read_lines(tmp_path / "work/outputs/metrics.jsonl")
    )
    assert (tmp_path / "work/outputs/lora/adapter_model.safetensors").is_file()


def test_the_python_example_saves_an_adapter_that_plain_peft_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config(
        "configs/demo.yaml",
        output_dir=tmp_path,
        dtype="float32",
        eval_data_path=None,
        max_steps=1,
        validation_rows=0,
        warmup_ratio=0,
        gradient_accumulation_steps=2,
    )
    trainer = ModelTrainer(config)
    model, tokenizer = trainer.load_model()
    dataset = trainer.load_data(config.train_data_path)
    model = trainer.train(model, tokenizer, dataset)
    trainer.save_model(model, tokenizer, config.save_path)

    assert read_lines(tmp_path / "metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 0.02
    ids = AutoTokenizer.from_pretrained(config.save_path)("Two and two make", return_tensors="pt")["input_ids"]
    base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    untrained = base(ids).logits
    loaded = PeftModel.from_pretrained(base, config.save_path)(ids).logits
    torch.testing.assert_close(loaded, model(ids.to(model.device)).logits.cpu(), atol=1e-3, rtol=0)
    assert not torch.allclose(loaded, untrained, atol=1e-2)


@pytest.mark.slow  # on a CPU without bfloat16
def test_a_sampler_that_rounds_otherwise_passes_its_proof_and_a_stale_one_fails(tmp_path):
    """vLLM runs wholly in bfloat16, where the trainer may add up in float32."""

    def loaded(dtype):
        recipe = ModelTrainer(load_config(model_name=SMOL, train_data_path="-", dtype=dtype, output_dir=tmp_path))
        model, tokenizer = recipe.load_model()
        return model, make_probes(model, PromptCodec(tokenizer, recipe.config))

    (model, probes), (other, _) = loaded("float32"), loaded("bfloat16")
    cast_frozen_layers_to_bfloat16(model)

    class Following(NativeEngine):
        def generate(self, prompts, sampling):
            set_peft_model_state_dict(other, get_peft_model_state_dict(model))
            return super().generate(prompts, sampling)

    with pytest.raises(ProofError, match="does not follow a change"):
        prove_engine(NativeEngine(other), model, probes, Sampling(3, ()), None, follows=True)
    assert "it follows" in prove_engine(Following(other), model, probes, Sampling(3, ()), None, follows=True)

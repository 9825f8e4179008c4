"""Each test shows that a workaround in grpokit/upstream/ is still needed. When one fails, remove the workaround."""

import inspect
from importlib.util import find_spec
from pathlib import Path

import bitsandbytes as bnb
import datasets
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import extract_model_from_parallel
from datasets import Dataset
from peft import get_peft_model
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import utils

from conf_train import load_config
from grpokit.models.adalora import adalora_config
from grpokit.upstream.workarounds import stock_trainer as trls_own
from tests.tiny import make_model
from tests.toy_rewards import constant
from train_grpo import ModelTrainer


def stock_trainer(keys, tmp_path, **overrides):
    model, tokenizer = ModelTrainer(load_config(**keys(**overrides))).load_model()
    args = GRPOConfig(tmp_path, use_cpu=True, bf16=False, beta=0.1, report_to=[])
    return GRPOTrainer(model, constant, args, Dataset.from_dict({"prompt": ["a"]}), processing_class=tokenizer)


def test_bitsandbytes_repacks_weights_on_some_cpus():
    assert "self.support_avx512bf16_for_cpu" in inspect.getsource(bnb.nn.Linear4bit.forward)


def test_trl_has_no_log_probability_function_without_triton():
    assert "_ChunkedLogProbFunction = None" in inspect.getsource(utils)


def test_trl_casts_the_adapter_of_a_quantised_model(keys, tmp_path):
    model = stock_trainer(keys, tmp_path, load_in_4bit=True).model
    assert {parameter.dtype for parameter in model.parameters() if parameter.requires_grad} == {torch.bfloat16}


def test_trl_gathers_one_value_a_row_inside_its_loss():
    assert "self.accelerator.gather(masked_seq_mean(" in inspect.getsource(GRPOTrainer._compute_loss)


def test_trl_refuses_one_process_on_several_gpus():
    assert "if args.n_gpu > 1:" in inspect.getsource(GRPOTrainer.__init__)


def test_torch_cannot_load_onto_a_numbered_cpu():
    assert torch.serialization._cpu_deserialize(torch.UntypedStorage(1), "cpu:0") is None


def test_accelerate_shards_on_no_cpu_and_imports_deepspeed_for_any_model():
    assert '"false").lower() == "true" and not cpu' in inspect.getsource(AcceleratorState.__init__)
    assert "from deepspeed import" in inspect.getsource(extract_model_from_parallel)


def test_deepspeed_unpickles_code_and_compiles_on_a_cpu():
    folder = Path(find_spec("deepspeed").origin).parent
    assert "weights_only=False" in (folder / "runtime/checkpoint_engine/torch_checkpoint_engine.py").read_text()
    assert "self.shm_comm_op = build_shm_op()" in (folder / "comm/torch.py").read_text()


def test_adalora_refuses_a_second_adapter():
    model = get_peft_model(make_model(), adalora_config({"r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}))
    with pytest.raises(ValueError, match="only 1 trainable adapter"):
        model.add_adapter("ref", model.peft_config["default"])


def test_a_trainer_that_unsloth_has_replaced_is_loaded_again_from_trls_file(monkeypatch):
    monkeypatch.setattr("trl.trainer.dpo_trainer.DPOTrainer", type("UnslothDPOTrainer", (), {}))
    assert "compute_ref_log_probs" in vars(trls_own("dpo_trainer", "DPOTrainer"))


def test_datasets_still_rounds_the_floats_of_a_json_column():
    assert datasets.Json().decode_example("2.9552564162035384e+16") != 2.9552564162035384e16

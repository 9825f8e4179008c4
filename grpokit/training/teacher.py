"""A frozen model whose predictions a recipe learns from."""

from typing import NamedTuple

from trl.trainer.utils import add_fused_lm_head

from grpokit.config.shared_config import SharedConfig
from grpokit.engines.engine_proofs import make_probes, prove_packing
from grpokit.errors import InputError
from grpokit.models.frozen import check_vocabulary, load_frozen
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.types import Model


class Teacher(NamedTuple):
    """A frozen model, and whether its micro-batches are packed."""

    model: Model
    is_packed: bool


def load_teacher(config: SharedConfig, runner: MicroBatchRunner, name: str, key: str = "teacher_model_name") -> Teacher:
    """Load a hub model, a folder or a finished run, whole on every rank. `key` names it in errors."""
    plan = runner.plan
    if plan.backend == "unsloth":
        raise InputError(f"{key}: Unsloth cannot run a second model beside its own. Set backend: transformers.")
    check_vocabulary(config, name, key)
    model = load_frozen(config, name, key, plan.torch_device, plan.torch_dtype)
    add_fused_lm_head(model, config.temperature)
    probes = make_probes(model, runner.codec)
    why_not_packed = plan.proofs.prove(f"packed pass of {name}", lambda: prove_packing(model, probes))
    return Teacher(model, not why_not_packed and runner.is_packed)

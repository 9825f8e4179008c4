"""A frozen model whose predictions a recipe learns from."""

from typing import TYPE_CHECKING, NamedTuple

from trl.trainer.utils import add_fused_lm_head

from grpokit.errors import InputError
from grpokit.models.frozen import check_vocabulary, load_frozen
from grpokit.rollout.agreement import make_probes, prove_packing
from grpokit.types import Model

if TYPE_CHECKING:
    from grpokit.training.base import RecipeTrainer


class Teacher(NamedTuple):
    model: Model
    is_packed: bool


def load_teacher(trainer: "RecipeTrainer", name: str, key: str = "teacher_model_name") -> Teacher:
    """Load a hub model, a folder or a finished run, whole on every rank. `key` names it in errors."""
    config, plan = trainer.run_config, trainer.plan
    if plan.backend == "unsloth":
        raise InputError(f"{key}: Unsloth cannot run a second model beside its own. Set backend: transformers.")
    check_vocabulary(config, name, key)
    model = load_frozen(config, name, key, plan.torch_device, plan.torch_dtype)
    add_fused_lm_head(model, config.temperature)
    probes = make_probes(model, trainer.sampler.codec)
    reason = plan.proofs.prove(f"packed pass of {name}", lambda: prove_packing(model, probes))
    return Teacher(model, not reason and bool(trainer.token_budget))

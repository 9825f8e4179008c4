"""Describe and load LoRA adapters, in PEFT's standard format."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from grpokit.config.base_keys import BaseKeys
from grpokit.config.key_groups import DEFAULT_TARGET_MODULES, ModelKeys, RunKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.errors import InputError, first_line, suggest
from grpokit.models.plan import MAX_VLLM_RANK
from grpokit.models.shards import set_weight
from grpokit.storage.checkpoints import Checkpoints
from grpokit.storage.saved_weights import WEIGHTS, find_adapter
from grpokit.types import Model
from grpokit.upstream.model_parts import image_parts

LINEAR = ("Linear", "Bfloat16Linear", "Linear4bit", "Linear8bitLt", "Conv1D")
# Besides rank, alpha and target modules, these options decide a saved adapter's shape and arithmetic.
_INHERITED = (
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "modules_to_save",
    "target_parameters",
)


def _linear_paths(model: Model, part: Model | None = None) -> list[str]:
    """Return the paths of the layers that can take an adapter, in the whole model or in a part of it."""
    inside = set((part or model).modules())
    head = model.get_output_embeddings()
    return [
        path
        for path, module in model.named_modules()
        if module in inside and module is not head and type(module).__name__ in LINEAR
    ]


def is_target(path: str, names: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _shortest(model: Model, paths: list[str]) -> list[str]:
    """Return bare names, such as q_proj, unless they would take in other layers too, such as a vision tower's."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    matched = {path for path, _ in model.named_modules() if is_target(path, names)}
    return names if matched == set(paths) else paths


def _language_targets(model: Model, wanted: list[str]) -> list[str]:
    """Return the paths that `lora_target_modules` means. They all lie in the part of the model that reads text."""
    paths = _linear_paths(model, model.get_decoder() if hasattr(model.config, "vision_config") else None)
    names = sorted({path.rpartition(".")[2] for path in paths})
    if wanted == ["all-linear"]:
        return paths
    pattern = ",".join(wanted)
    if not re.fullmatch(r"[\w.,-]+", pattern):  # it is a regular expression, which must match a whole path as in PEFT
        with suppress(re.error):
            matched = [path for path in paths if re.fullmatch(pattern, path)]
            if matched:
                return matched
        raise InputError(f"lora_target_modules: the pattern {pattern} matches no layer. Match paths like {paths[0]}.")
    missing = [name for name in wanted if not any(is_target(path, [name]) for path in paths)]
    if wanted == DEFAULT_TARGET_MODULES:
        if not missing:  # a hybrid model's other kind of attention has projections of its own
            return [path for path in paths if is_target(path, wanted) or ".linear_attn." in path]
        note(
            f"lora_target_modules: this model names its projections differently, so these are used: {', '.join(names)}."
        )
        return paths
    if missing:
        raise InputError(
            f"lora_target_modules: {missing[0]} is not a layer that can take an adapter.{suggest(missing[0], names)} "
            f"Choose among: {', '.join(names)}."
        )
    return [path for path in paths if is_target(path, wanted)]


def _as_text_model(name: str) -> str:
    """Return a name as it is in a model's text-only class. Unsloth loads the class that could take images too."""
    return name.replace("model.language_model.", "model.")


def _adapted_paths(model: Model, adapter: Path) -> list[str] | None:
    """Return the paths of the layers that a saved adapter has weights for, or None if it is for another model."""
    with _explained_reading(adapter), safe_open(adapter / WEIGHTS, "pt") as file:
        names = [_as_text_model(name.removeprefix("base_model.model.")) for name in list(file.keys())]
    saved = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
    paths = [path for path in _linear_paths(model) if _as_text_model(path) in saved]
    return paths if saved and len(paths) == len(saved) else None


def frozen_parts(model: Model, config: BaseKeys) -> list[Model]:
    """Return the parts of a vision-language model that the config leaves untrained."""
    if not config.vision:
        return []
    encoder = model.get_encoder("image")
    decoder = model.get_decoder()
    if model in (encoder, decoder):
        raise InputError("vision: this model does not say which part reads images and which text. Name another.")
    language = [decoder, model.get_output_embeddings()] if config.freeze_language else []
    images = image_parts(model) if config.samples_in_training else [encoder]  # vLLM takes no adapter on any of them
    return [*images, *language] if config.freeze_vision else language


def _vision_targets(model: Model, config: ModelKeys) -> list[str]:
    """Return `lora_target_modules` in the language model, and every linear layer outside it that is not frozen."""
    untrained = [*frozen_parts(model, config), model.get_output_embeddings()]
    left_out = {module for part in untrained for module in part.modules()}
    language = set(model.get_decoder().modules())
    wanted = _language_targets(model, config.lora_target_modules)
    targets = [
        path
        for path, module in model.named_modules()
        if type(module).__name__ in LINEAR and module not in left_out
        if module not in language or path in wanted
    ]
    if not targets:
        raise InputError("freeze_vision and freeze_language leave this model nothing to train. Turn one off.")
    return targets


def saved_options(adapter: str) -> dict[str, Any]:
    """Return the `lora_options` that a saved adapter decides. AdaLoRA's loads as a plain one of its starting rank."""
    file = find_adapter(adapter) / "adapter_config.json"
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        options = {key: saved[key] for key in ("lora_alpha", "target_modules")}
        options["r"] = saved.get("init_r") or saved["r"]
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{file} does not describe a LoRA adapter ({first_line(error)}). Name one that does."
        ) from None
    return options | {key: saved[key] for key in _INHERITED if saved.get(key)}


def with_saved_adapter(model: Model, adapter: str | Path) -> Model:
    """Load an adapter whole, as `PeftModel.from_pretrained` does, even one that is for the model's other class."""
    options = _fitted_options(model, str(adapter))
    model = get_peft_model(model, LoraConfig(**options, task_type="CAUSAL_LM"))
    load_adapter_weights(model, find_adapter(str(adapter)))
    return model.eval()


def _fitted_options(model: Model, adapter: str) -> dict[str, object]:
    """Return a saved adapter's options, with its target modules as this model names them."""
    paths = _adapted_paths(model, find_adapter(adapter))
    options = saved_options(adapter)
    if paths:
        options["target_modules"] = _shortest(model, paths)
    return options


def lora_options(model: Model, config: SharedConfig) -> dict[str, Any]:
    """Return the arguments that PEFT's `LoraConfig` and Unsloth's `get_peft_model` have in common."""
    options: dict[str, Any] = {"lora_dropout": config.lora_dropout, "bias": "none"}
    if config.init_adapter:
        saved = _fitted_options(model, config.init_adapter)
        note(f"Rank {saved['r']}, alpha {saved['lora_alpha']} and the target modules come from {config.init_adapter}.")
        return options | saved
    wanted = config.lora_target_modules
    paths = _vision_targets(model, config) if config.vision else _language_targets(model, wanted)
    if wanted == DEFAULT_TARGET_MODULES and not config.overwrite:
        paths = _paths_of_the_run(model, config) or paths
    return options | {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": _shortest(model, paths)}


def _paths_of_the_run(model: Model, config: RunKeys) -> list[str] | None:
    """Return the layers that the run's checkpoints adapt. A resumed run keeps them even if the default has changed."""
    for checkpoint in reversed(Checkpoints(Path(config.output_dir)).by_step().values()):
        with suppress(InputError):  # the run sets a damaged one aside
            return _adapted_paths(model, checkpoint)
    return None


@contextmanager
def _explained_reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged ({first_line(error)}). Use a whole copy.") from None


def load_adapter_weights(model: Model, folder: Path) -> None:
    """Load weights into the model's adapter, all of them or none."""
    with _explained_reading(folder):
        weights = load_file(folder / WEIGHTS)
    weights = {_as_text_model(name): value for name, value in weights.items()}
    parameters = list(model.named_parameters())
    # Only PEFT knows the name under which it saves a parameter, so have it rename the parameters' indices.
    indices = {name: torch.tensor(index) for index, (name, _) in enumerate(parameters)}
    saved_as = get_peft_model_state_dict(model, indices, save_embedding_layers=False)
    expected = {_as_text_model(name): parameters[int(index)][1] for name, index in saved_as.items()}

    # An AdaLoRA adapter loads into a plain one with its scales multiplied into A.
    scale_names = [name for name in weights if name.endswith(".lora_E") and name not in expected]
    for name in scale_names:
        prefix = name.removesuffix("E")
        scales = weights.pop(name)
        weights[f"{prefix}A.weight"] = weights.pop(f"{prefix}A") * scales
        weights[f"{prefix}B.weight"] = weights.pop(f"{prefix}B")
    for name in expected.keys() | weights.keys():
        own = expected.get(name)
        if own is None or name not in weights or weights[name].shape != getattr(own, "ds_shape", own.shape):
            raise InputError(f"{folder} is an adapter for another model ({name} differs). Set model_name to its base.")
    for name, parameter in expected.items():
        set_weight(parameter, weights[name])


def vllm_rank(config: ModelKeys) -> int:
    """Return the adapter's rank, rounded up to one of the few that vLLM reserves room for."""
    rank = saved_options(config.init_adapter)["r"] if config.init_adapter else config.lora_rank
    return next((allowed for allowed in (8, 16, 32, 64, 128, 256, 320) if allowed >= rank), MAX_VLLM_RANK)

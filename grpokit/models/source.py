"""Read a model's description without its weights, and explain a model that will not load."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)

from grpokit.config.key_groups import LengthKeys, ModelKeys
from grpokit.errors import InputError, first_line, suggest
from grpokit.types import Model, ModelConfig, Tokenizer
from grpokit.upstream.processors import processors_without_torchvision
from grpokit.upstream.workarounds import made_up_weights, unsharded_loading

PROMPT_END = "{# The prompt of the grpokit run ends here. #}"  # in a saved chat template


def _hub_options(config: ModelKeys) -> dict[str, Any]:
    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    if config.revision:
        options["revision"] = config.revision
    return options


def _may_be_pickled(config: ModelKeys) -> bool:
    """Say whether a model with no safetensors weights may have others. Offline, they may just not be downloaded."""
    if Path(config.model_name).is_dir():
        return any(Path(config.model_name).glob("pytorch_model*.bin"))
    names = ("pytorch_model.bin", "pytorch_model.bin.index.json")
    cached = (try_to_load_from_cache(config.model_name, name, revision=config.revision) for name in names)
    return not is_offline_mode() or any(isinstance(path, str) for path in cached)


@contextmanager
def explained_loading(
    config: ModelKeys, errors: tuple[type[Exception], ...] = (), key: str = "model_name"
) -> Iterator[None]:
    """Turn a loading error into one that names the cause and the fix. `errors` are further types to catch."""
    try:
        yield
    except InputError:
        raise
    except (OSError, HFValidationError, SafetensorError, *errors) as error:
        name = config.model_name
        is_missing = isinstance(error, OSError)
        if "trust_remote_code" in str(error):
            cause = "it needs its own Python code"
            fix = "If you trust its authors, set trust_remote_code: true"
        elif "safetensors" in str(error) and is_missing and not config.trust_remote_code and _may_be_pickled(config):
            cause = "it has no safetensors weights"
            fix = "To load pickled weights, set trust_remote_code: true"
        elif Path(name).is_dir():
            cause = first_line(error)
            fix = "Name a folder with a whole model and its tokenizer"
        elif is_missing and is_offline_mode():
            cause = "HF_HUB_OFFLINE is set, and the cache does not hold all of it"
            fix = f"While online, run hf download {name} --revision {config.revision or 'main'}"
        elif config.revision:
            cause = f"the hub did not serve its commit {config.revision}, which the run began on ({first_line(error)})"
            fix = "Check the network. To use its newest weights instead, remove base_revision from that run's run.json"
        else:
            cause = f"there is no such folder, and the hub did not serve it ({first_line(error)})"
            fix = "Check the spelling and the network; a gated model needs `hf auth login`"
        raise InputError(f"{key}: cannot load {name}: {cause}. {fix}.") from None


@contextmanager
def loading_weights(config: ModelKeys, key: str = "model_name") -> Iterator[None]:
    """Explain a model that will not load, and refuse one whose files do not hold all of its weights."""
    with explained_loading(config, key=key), made_up_weights() as missing:
        yield
    if missing:
        raise InputError(
            f"{key}: {config.model_name} lacks {len(missing):,} of its weights, or holds them in another shape, such "
            f"as {min(missing)}. They would be random. Download or save the whole model again."
        )


def read_model_config(config: ModelKeys, key: str = "model_name") -> ModelConfig:
    """Read the config of `config.model_name`. `key` names that in errors."""
    if (Path(config.model_name) / "adapter_config.json").is_file():
        fix = "Name its base here, and it as init_adapter" if key == "model_name" else "Name its run's folder"
        raise InputError(f"{key}: {config.model_name} is an adapter. {fix}.")
    with explained_loading(config, (ValueError,), key):
        model_config = AutoConfig.from_pretrained(config.model_name, **_hub_options(config))
    if config.vision and not hasattr(model_config, "vision_config"):
        raise InputError(
            f"{config.model_name} takes no images. Name a model that does, or set vision: false to leave them out."
        )
    return _with_model_options(model_config, config.model_options) if config.model_options else model_config


def _with_model_options(model_config: ModelConfig, changes: Mapping[str, object]) -> ModelConfig:
    keys = model_config.to_dict()
    if unknown := changes.keys() - keys.keys():
        name = next(iter(unknown))
        raise InputError(f"model_options: this model's config has no {name}.{suggest(name, keys) or ' Remove it.'}")
    # A value that is derived from a changed one is dropped, so that the config works it out again.
    derived = {"head_dim": {"hidden_size", "num_attention_heads"}, "layer_types": {"num_hidden_layers"}}
    kept = {name: value for name, value in keys.items() if not derived.get(name, set()) & changes.keys()}
    try:
        reshaped = type(model_config).from_dict({**kept, **changes})
        if reshaped.num_attention_heads % (getattr(reshaped, "num_key_value_heads", None) or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    except Exception as error:  # the hub's validation errors have no common base
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"model_options do not make a model ({reason}). Mend them.") from None
    return reshaped


def model_class(config: ModelKeys) -> Any:
    if config.vision:
        return AutoModelForImageTextToText
    model_config = read_model_config(config)
    needs_tower = hasattr(model_config, "vision_config") and type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    if needs_tower and not config.trust_remote_code:
        raise InputError(
            f"{config.model_name} loads only with its vision tower, and no row has an image. Set vision: true."
        )
    return AutoModelForCausalLM


def load_pretrained(config: ModelKeys, cls: Any = None, key: str = "model_name", **options: Any) -> Model:
    """Load the weights of `config.model_name`, with no pickle and none of the model's code unless that is trusted."""
    with loading_weights(config, key), unsharded_loading():
        return (cls or model_class(config)).from_pretrained(
            config.model_name,
            use_safetensors=None if config.trust_remote_code else True,
            **_hub_options(config),
            **options,
        )


def restore_description(model: Model, config: ModelKeys) -> None:
    """Give a model that was built from its config alone its name, and the end tokens that another file holds."""
    model.name_or_path = model.config.name_or_path = config.model_name
    with suppress(OSError):  # not every model has one
        revision = config.revision or "main"
        model.generation_config = GenerationConfig.from_pretrained(config.model_name, revision=revision)


def base_revision(config: ModelKeys) -> str | None:
    """Return the hub commit that the model is loaded from, if it comes from the hub."""
    if Path(config.model_name).is_dir():
        return None
    return getattr(read_model_config(config), "_commit_hash", None)


def _read_processor(config: ModelKeys) -> Tokenizer:
    read_model_config(config)  # it refuses a model that takes no images
    options = config.processor_options
    with processors_without_torchvision():
        processor = AutoProcessor.from_pretrained(config.model_name, **_hub_options(config), **options)
    known = {*vars(processor), *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := options.keys() - known:
        name = next(iter(unknown))
        fix = suggest(name, known) or " Remove it."
        raise InputError(f"processor_options: this model's processor has no {name}.{fix}")
    return processor


def without_saved_prompt(tokenizer: Tokenizer) -> Tokenizer:
    """Remove the prompt that a run saved in the chat template for other programs. Our prompts come from the config."""
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.rpartition(PROMPT_END)[2]
    return tokenizer


def read_tokenizer(config: ModelKeys, key: str = "model_name") -> Tokenizer:
    """Load the tokenizer, or the processor of a model that takes images."""
    with explained_loading(config, (ValueError,), key):
        if config.vision:
            loaded = _read_processor(config)
        else:
            loaded = AutoTokenizer.from_pretrained(config.model_name, **_hub_options(config))
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return without_saved_prompt(loaded)


def context_length(model_config: ModelConfig) -> int:
    """Return the most tokens that the model can read. A model that states no limit has none."""
    return getattr(model_config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def sequence_limit(config: LengthKeys, model_config: ModelConfig) -> int:
    """Return the longest sequence under the config and in the model's context."""
    assert config.max_seq_length
    return min(config.max_seq_length, context_length(model_config))


def prompt_limit(config: LengthKeys, model_config: ModelConfig) -> int:
    """Return the longest prompt that leaves room for a completion, under the config and in the model's context."""
    assert config.max_prompt_length
    context = context_length(model_config)
    if config.max_completion_length >= context:
        raise InputError(
            f"max_completion_length leaves no room for a prompt in this model's {context} tokens. Lower it."
        )
    return min(config.max_prompt_length, context - config.max_completion_length)

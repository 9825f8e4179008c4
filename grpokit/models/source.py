"""Read a model's description without its weights, and explain a model that will not load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from grpokit.config.keys import SharedConfig
from grpokit.errors import InputError, first_line


@contextmanager
def explained_loading(config: SharedConfig, errors: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, HFValidationError, SafetensorError, *errors) as error:
        name = config.model_name
        if "trust_remote_code" in str(error):
            cause, fix = "it needs its own Python code", "If you trust its authors, set trust_remote_code: true"
        elif "safetensors" in str(error) and isinstance(error, OSError):
            cause, fix = "it has no safetensors weights", "To load pickled weights, set trust_remote_code: true"
        elif Path(name).is_dir():
            cause, fix = first_line(error), "Name a folder with a whole model and its tokenizer"
        else:
            cause = f"there is no such folder, and the hub did not serve it ({first_line(error)})"
            fix = "Check the spelling and the network; a gated model needs `hf auth login`"
        raise InputError(f"model_name: cannot load {name}: {cause}. {fix}.") from None


def read_model_config(config: SharedConfig) -> Any:
    if (Path(config.model_name) / "adapter_config.json").is_file():
        raise InputError(f"model_name: {config.model_name} is an adapter. Name its base here, and it as init_adapter.")
    with explained_loading(config, (ValueError,)):
        return AutoConfig.from_pretrained(config.model_name, trust_remote_code=config.trust_remote_code)


def read_tokenizer(config: SharedConfig) -> Any:
    with explained_loading(config, (ValueError,)):
        return AutoTokenizer.from_pretrained(config.model_name, trust_remote_code=config.trust_remote_code)


def prompt_limit(config: SharedConfig, model_config: Any) -> int:
    """The longest prompt that leaves room for a completion, under the config and in the model's context."""
    assert config.max_prompt_length
    context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if context is None:
        return config.max_prompt_length
    if config.max_completion_length >= context:
        raise InputError(
            f"max_completion_length leaves no room for a prompt in this model's {context} tokens. Lower it."
        )
    return min(config.max_prompt_length, context - config.max_completion_length)

"""Save what a recipe trained, so that plain PEFT and transformers prompt it as its run did."""

from contextlib import suppress
from pathlib import Path

from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank, note
from grpokit.data.prompts import Messages, preamble
from grpokit.errors import InputError
from grpokit.export.descriptions import model_card, usage
from grpokit.export.template import prompting_tokenizer
from grpokit.models.weights import save_trained
from grpokit.runs.results import Results, read_results, trained_preamble
from grpokit.storage.folder import RunFolder
from grpokit.tokens.chat_template import PromptCodec
from grpokit.types import Model, Tokenizer


def _from_the_run(config: SharedConfig) -> tuple[Messages, Results | None]:
    """Return the turns that came before each question, and the results. A program may save with no finished run."""
    folder = RunFolder(config.output_dir)
    with suppress(InputError):
        if folder.record()["state"] == "finished":
            return trained_preamble(folder, config) or [], read_results(folder)
    return preamble(config), None


def save_adapter(model: Model, tokenizer: Tokenizer, config: SharedConfig, path: Path) -> None:
    """Save the adapter, or the whole model where it has none, with its tokenizer and a card. Every rank calls this."""
    is_adapter = hasattr(model, "peft_config")

    def describe(folder: Path) -> None:
        turns, results = _from_the_run(config)
        plain = config.model_copy(update={"tools": [], "environment": None})  # a caller offers its own tools
        codec = PromptCodec(tokenizer, plain)
        prompting_tokenizer(codec, turns, config, is_removable=True).save_pretrained(folder)
        card = model_card(config, turns, results, ("Use", usage(config, is_adapter)), is_adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")

    save_trained(model, path, describe)
    if is_main_rank():
        note(f"Saved the {'adapter' if is_adapter else 'model'} to {path}.")

"""Keep the untrained model's greedy completions on disk, so that a second run need not sample its baseline again.

Only tokens are kept. The rewards and the grader run each time, so editing them cannot leave a score stale.
"""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple

from accelerate.utils import gather_object

from grpokit.engines.interface import Completion, Sampling
from grpokit.errors import RunError
from grpokit.files import cache_folder, write_text
from grpokit.models.hardware import describe_hardware
from grpokit.models.weights import checksums
from grpokit.types import Model
from grpokit.versions import installed_versions

FORMAT_VERSION = 1
MIN_SECONDS = 3  # a quicker batch is not worth a file
MAX_FILES = 200  # the oldest go first


def _describe_model(model: Model) -> list[object]:
    """Return everything that decides a model's output. A new adapter has no effect, whatever its seed and its rank."""
    weights = dict(model.named_parameters())
    is_new = not any(weight.any() for name, weight in weights.items() if "lora_B" in name)
    if is_new:
        weights = {name: weight for name, weight in weights.items() if "lora_A" not in name and "lora_B" not in name}
    scales = [] if is_new else [getattr(module, "scaling", None) for module in model.modules()]
    return [
        model.config.to_json_string(),
        checksums(weights.values()),
        scales,
        model.get_input_embeddings().weight.dtype,
    ]


class CompletionCache:
    """A disk cache of greedy completions for one state of the weights, keyed by a hash of all that decides them."""

    def __init__(self, model: Model, engine_name: str) -> None:
        machine = [describe_hardware(model.device), installed_versions()]
        self._setting = [FORMAT_VERSION, engine_name, *machine, *_describe_model(model)]
        self._folder = cache_folder() / "completions"

    def completions(
        self, prompts: list[list[int]], sampling: Sampling, generate: Callable[[], list[Completion]]
    ) -> list[Completion]:
        """Return the stored completions of this batch, or else generate and store them. Every rank calls this."""
        if sampling.temperature or sampling.prefix_cache or sampling.holds_stop or sampling.image_batch:
            return generate()
        limits = [sampling.max_tokens, sampling.end_tokens, sampling.suppress_tokens, sampling.extra]
        key = repr([self._setting, prompts, limits, sampling.grammar and sampling.grammar.text])
        file = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        stored: list[Completion] = []
        with suppress(OSError, ValueError, TypeError):
            stored = [Completion(*fields) for fields in json.loads(file.read_bytes())]
        if all(gather_object([len(stored) == len(prompts)])):
            return stored
        started = time.monotonic()
        completions = generate()
        if time.monotonic() - started >= MIN_SECONDS:
            with suppress(OSError, RunError):  # a run does not depend on the cache
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a reply may repeat private data
                write_text(file, json.dumps(list(map(astuple, completions))))
                oldest_first = sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime)
                for old in oldest_first[:-MAX_FILES]:
                    old.unlink()
        return completions

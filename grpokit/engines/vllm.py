"""The engine that samples with vLLM, in this process or on a server. vLLM gets the adapter itself, never a merge."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cache
from typing import Any, Self

from accelerate.utils import gather_object

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.engines.interface import Completion, Engine, Sampling
from grpokit.engines.vllm_local import LocalVllm
from grpokit.engines.vllm_server import VllmServer
from grpokit.errors import InputError
from grpokit.models.libraries import captured_output
from grpokit.models.plan import WITHOUT_VLLM
from grpokit.models.weights import weights_version
from grpokit.tokens.token_ids import image_hashes_in, is_image
from grpokit.types import Model


class VllmEngine:
    """The engine that samples with vLLM, and sends it the trained weights whenever they have changed."""

    name = "vllm"

    def __init__(self, config: SharedConfig, model: Model) -> None:
        self.is_server = bool(config.vllm_server_base_url)
        with captured_output(config.verbose):
            self.vllm = (VllmServer if self.is_server else LocalVllm)(config, model)
        self._model = model
        self._regex = config.trl_options.get("vllm_structured_outputs_regex")
        self._sent_version: list[int] | None = None
        self._follows_weights = True
        self._is_awake = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Keep vLLM's memory, and so its prefix cache, until the outermost such block ends."""
        if self._is_awake:
            yield
            return
        self.vllm.wake_up()
        self._is_awake = True
        try:
            yield
        finally:
            self._is_awake = False
            self.vllm.sleep()

    def _send_weights(self) -> None:
        """Send each version of the policy once.

        The version is a checksum of the weights, so no step or resume can leave vLLM with stale ones.
        """
        version = weights_version(self._model)
        if any(gather_object([version != self._sent_version])):
            self.vllm.load(self._model)
            self._sent_version = version

    def as_of_now(self) -> Self:
        """Return an engine that has the present weights and never reads the model again, for a thread to use."""
        self._send_weights()
        engine = copy(self)
        engine._follows_weights = False
        return engine

    def _options(self, sampling: Sampling) -> dict[str, Any]:
        """Return the settings under the names of vLLM's `SamplingParams`."""
        options = {
            "max_tokens": sampling.max_tokens,
            "stop_token_ids": list(sampling.end_tokens),
            "ignore_eos": True,  # the model's own defaults never apply
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": 1.0,
            "logit_bias": dict.fromkeys(sampling.suppress_tokens, -100.0) or None,  # the lowest that vLLM takes
            "logprobs": 0,
        }
        if sampling.stop_texts:
            options |= {"stop": list(sampling.stop_texts), "skip_special_tokens": False}
        if sampling.grammar:
            options["structured_outputs"] = {"grammar": sampling.grammar.ending_in(sampling.end_tokens)}
        elif self._regex and sampling.end_tokens:  # the proofs at start-up sample with no end tokens
            options["structured_outputs"] = {"regex": self._regex}
        return options | sampling.extra

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        options = self._options(sampling)
        image_batch = sampling.image_batch
        # vLLM reports log-probabilities after its filters and its grammar, but the trainer needs them from before.
        has_grammar = "structured_outputs" in options
        unfilters = sampling.filters and sampling.temperature > 0 and self.vllm.can_unfilter
        lacks_logprobs = has_grammar or (sampling.filters and not unfilters)
        if lacks_logprobs and sampling.temperature:
            _note_no_gap()

        expected_ids = sent_ids = [list(ids) for ids in prompts]
        images: list[list[Any]] = [[] for _ in prompts]
        if image_batch:
            open_images = cache(image_batch.images)
            images = [open_images(tuple(image_hashes_in(ids))) for ids in prompts]
            expected_ids = [[image_batch.token_id if is_image(token) else token for token in ids] for ids in prompts]
            # vLLM in this process expands each image's placeholder itself, so it gets one token for each image.
            sent_ids = expected_ids if self.is_server else [image_batch.collapsed(ids) for ids in prompts]

        with self.awake():
            if self._follows_weights:
                self._send_weights()
            outputs = self.vllm.generate(sent_ids, images, options, unfilters, image_batch and image_batch.token_id)
        if image_batch and [prompt_ids for prompt_ids, _, _ in outputs] != expected_ids:
            raise InputError(f"vLLM makes other tokens of an image than the model's processor does. {WITHOUT_VLLM}")
        trimmed = [(sampling.trim(ids), logprobs) for _, ids, logprobs in outputs]  # vLLM knows nothing of `holds_stop`
        return [Completion(ids, None if lacks_logprobs else logprobs[: len(ids)]) for ids, logprobs in trimmed]


def awake(engine: Engine) -> AbstractContextManager[None]:
    """Return a context in which a vLLM engine does not sleep between calls. Other engines never sleep."""
    return engine.awake() if isinstance(engine, VllmEngine) else nullcontext()


@cache
def _note_no_gap() -> None:
    note("This vLLM reports log-probabilities only after a grammar, top_k and its kin, so no gap is corrected there.")

"""The sampling parameters of an HTTP call, and their limits."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from grpokit.engines.interface import Sampling
from grpokit.errors import InputError
from grpokit.tokens.chat_template import PromptCodec

MAX_SAMPLES = 1024
MAX_STOPS = 32
MAX_STOP_BYTES = 64
_Stops = tuple[Annotated[bytes, Field(min_length=1, max_length=MAX_STOP_BYTES)] | StrictInt, ...]


class TooLongError(InputError):
    """The error for a prompt that is too long.

    Clients recognise it by OpenAI's code and words, or by Anthropic's words, so it has them all.
    """

    code = "context_length_exceeded"

    def __init__(self, limit: int, cause: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and the prompt is too long: {cause}. "
            "Shorten it, or raise max_seq_length."
        )


def _zero_if_tiny(temperature: float) -> float:
    return temperature if temperature > 1e-5 else 0.0


class SamplingParams(BaseModel):
    """The sampling parameters of a call. Calls with equal parameters can share a batch."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)  # None: as many as fit
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: Annotated[float, AfterValidator(_zero_if_tiny)] = Field(1.0, ge=0, le=100)
    top_k: int = Field(-1, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    # Texts or tokens, beside the model's end tokens. An empty list turns even those off.
    stop: Annotated[_Stops | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None

    @property
    def stop_texts(self) -> list[str]:
        return [stop.decode() for stop in self.stop or () if isinstance(stop, bytes)]

    def tokens(self, prompt: list[int], count: int) -> int:
        """Return the most tokens that `count` samples can have in all, with their prompts."""
        return count * (len(prompt) + (self.max_tokens or 0))

    def fitted(self, prompt: list[int], count: int, max_length: int, max_call_tokens: int) -> Self:
        """Return the settings with `max_tokens` set, and refuse a call that is past a limit."""
        tokens = self.max_tokens or max(1, max_length - len(prompt))
        limit = max_length + 1 if tokens == 1 else max_length  # a single new token needs no further position
        if len(prompt) + tokens > limit:
            raise TooLongError(max_length, f"it has {len(prompt):,} tokens, and max_tokens is {tokens:,}")
        if (
            not 1 <= count <= MAX_SAMPLES
            or count * (len(prompt) + tokens) > max_call_tokens
            or len(self.stop or ()) > MAX_STOPS
        ):
            raise InputError(
                f"One call is limited to 1 to {MAX_SAMPLES:,} samples, {max_call_tokens:,} tokens in all and "
                f"{MAX_STOPS} stops. Split this one."
            )
        return self.model_copy(update={"max_tokens": tokens})

    def applied_to(self, sampling: Sampling, codec: PromptCodec) -> Sampling:
        """Return the engine's settings, changed to end a completion where these say."""
        texts = self.stop_texts
        tokens = [stop for stop in self.stop or () if isinstance(stop, int)]

        def holds_stop(token_ids: list[int]) -> bool:
            text = codec.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            return any(stop in text for stop in texts)

        return replace(
            sampling,
            max_tokens=self.max_tokens or sampling.max_tokens,
            end_tokens=() if self.stop == () else (*sampling.end_tokens, *tokens),
            holds_stop=holds_stop if texts else None,
            stop_texts=tuple(texts),
        )

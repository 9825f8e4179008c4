"""The JSON bodies of the Tinker SDK. Fields that a later SDK adds are ignored."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field

from grpokit.api.sampling_params import SamplingParams
from grpokit.service.service import Service


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
_Metadata = Annotated[dict[str, str], Field(max_length=64)] | None


class Body(BaseModel):
    """The base class of the SDK's JSON bodies."""

    model_config = ConfigDict(protected_namespaces=())


class Session(Body):
    """A body that names a client's session."""

    session_id: str


class NewRun(Session):
    """The fields that all calls which start a training run share."""

    model_seq_id: int = Field(ge=0, lt=2**63)
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = Field(None, max_length=64)
    optimizer_config: dict[Literal["type"], Literal["adamw"]] | None = None

    @property
    def run_id(self) -> str:
        return f"{self.session_id}:train:{self.model_seq_id}"  # the SDK works this out for itself too


class Lora(Body):
    """The rank, the seed and the layers of a new adapter."""

    rank: int = Field(ge=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class CreateModel(NewRun):
    """The body of a call that starts a run with a new adapter."""

    lora_config: Lora


class LoadWeights(NewRun):
    """The body of a call that starts a run from a checkpoint."""

    path: str
    optimizer: bool


class RunCall(Body):
    """The body of a call on a run. `seq_id` gives its order among the run's calls."""

    model_id: str
    seq_id: int | None = Field(None, ge=0)


class OptimStep(RunCall):
    """The body of a call that steps a run's optimiser."""

    adam_params: dict[str, Any] | None = None  # checked later, so that a refused call still takes its turn


class Save(RunCall):
    """The body of a call that saves a run's weights."""

    path: str | None = None
    overwrite: bool = False
    ttl_seconds: int | None = Field(None, ge=1, le=10**10)
    kind: str = "snapshot"
    user_metadata: _Metadata = None


class NewSampler(Body):
    """The body of a call that makes a sampler from the base model or a checkpoint."""

    base_model: str | None = None
    model_path: str | None = None


class Chunk(Body):
    """A part of a prompt, as tokens."""

    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[int]


class Prompt(Body):
    """A prompt, as a list of chunks."""

    chunks: list[Chunk]


class Sample(Body):
    """The body of a call that samples completions of one prompt."""

    sampling_session_id: str = Field(max_length=64)
    seq_id: int | None = None
    prompt: Prompt
    num_samples: int = 1
    sampling_params: SamplingParams
    prompt_logprobs: bool = False
    prompt_logprobs_last_n: int | None = Field(None, ge=1)
    # These are not supported, so any value but the default is refused.
    topk_prompt_logprobs: Literal[0] = 0
    topk_sample_logprobs: Literal[0] = 0
    prompt_alt_tokens_k: Literal[0] = 0
    target_prompt_logprobs: None = None


class Retrieve(Body):
    """The body of a request for the result of an earlier call."""

    request_id: str


class WeightsInfo(Body):
    """The body of a request for a checkpoint's base model and rank."""

    tinker_path: str

"""Convert the Tinker SDK's protobuf messages to tensors, and results to its messages."""

import math
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as proto
from torch import Tensor

from grpokit.errors import InputError
from grpokit.service.model import Datum
from grpokit.service.sampling import Sampled
from grpokit.service.training import Scored

MAX_CANDIDATES = 256  # the most values for each token, in a tensor of two dimensions
_TYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}


def read_request(body: bytes) -> Any:
    try:
        return proto.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError(
            "The body is not the protobuf that this call takes. Use version 0.43 of the SDK, or later."
        ) from None


def loss_options(request: Any) -> dict[str, float | str]:
    typed = {
        name: value.text if value.HasField("text") else value.number
        for name, value in request.loss_fn_config_v2.items()
    }
    return dict(request.loss_fn_config) | typed


def _tensor(message: Any, length: int) -> Tensor:
    """Read a dense or CSR tensor whose first dimension is `length`. The caller explains any error."""
    dtype = _TYPES[message.dtype]
    shape = tuple(message.shape)
    if shape and (shape[0] != length or len(shape) > 2 or not 0 < math.prod(shape[1:]) <= MAX_CANDIDATES):
        raise ValueError
    if not message.HasField("sparse_csr"):
        return torch.from_numpy(np.frombuffer(message.dense, dtype).reshape(shape or length).copy())
    sparse = message.sparse_csr
    dense = np.zeros(shape, dtype)
    counts: Any = np.diff(np.frombuffer(sparse.crow_indices, np.int64))
    if counts.min() < 0 or counts.max() > shape[1]:
        raise ValueError
    rows = np.repeat(np.arange(length), counts)
    columns = np.frombuffer(sparse.col_indices, np.int64)
    dense[rows, columns] = np.frombuffer(sparse.values, dtype)
    return torch.from_numpy(dense)


def read_tokens(datum: Any, place: str) -> list[int]:
    chunks = datum.model_input
    if not all(chunk.HasField("encoded_text") and len(chunk.encoded_text.tokens) % 4 == 0 for chunk in chunks):
        raise InputError(f"{place}: this server takes text only. Build model_input with ModelInput.from_ints.")
    token_bytes = b"".join(chunk.encoded_text.tokens for chunk in chunks)
    return np.frombuffer(token_bytes, np.int32).tolist()


def read_datum(datum: Any, tokens: list[int], vocabulary: int, place: str) -> Datum:
    inputs = {}
    for name, message in datum.loss_fn_inputs.items():
        try:
            inputs[name] = _tensor(message, len(tokens))
        except (ValueError, KeyError, IndexError):
            raise InputError(
                f"{place}: {name} does not fit model_input's {len(tokens):,} tokens. Give it one value for each, "
                f"or up to {MAX_CANDIDATES}."
            ) from None
        if not inputs[name].isfinite().all():
            raise InputError(f"{place}: {name} holds NaN or infinity. Give finite numbers.")
    targets = inputs.get("target_tokens")
    if targets is None or targets.is_floating_point() or targets.min() < 0 or targets.max() >= vocabulary:
        raise InputError(f"{place}: loss_fn_inputs needs target_tokens, as integers from 0 to {vocabulary - 1}.")
    return Datum(tokens, {name: value.long() if value is targets else value.float() for name, value in inputs.items()})


def _bytes(values: Any, dtype: Any) -> bytes:
    return np.asarray(values, dtype).tobytes()


def write_result(result: Scored | Sampled) -> bytes:
    if isinstance(result, Sampled):
        sequences = [
            proto.SampledSequence(
                tokens=_bytes(completion.token_ids, np.int32),
                logprobs=_bytes(completion.logprobs, np.float32),
                stop_reason=proto.STOP_REASON_STOP if stopped else proto.STOP_REASON_LENGTH,
            )
            for completion, stopped in zip(result.completions, result.stopped, strict=True)
        ]
        prompt = _bytes(result.prompt_logprobs or [], np.float32)
        return proto.SampleResponse(sequences=sequences, prompt_logprobs=prompt).SerializeToString()
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": result.loss})
    for logprobs in result.logprobs:  # each datum gets a record, because their shapes may differ
        data = logprobs.numpy().tobytes()
        tensor: Any = {"data": data, "offsets": _bytes([0, len(data)], np.int64), "trailing_shape": logprobs.shape[1:]}
        output.loss_fn_outputs.add(
            num_datums=1, fields={"logprobs": proto.BatchedTensor(**tensor, dtype=proto.DTYPE_FLOAT32)}
        )
    return output.SerializeToString()

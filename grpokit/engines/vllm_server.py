"""Check that a vLLM server was started as training needs, and send it weights and prompts."""

import math
import time
import uuid
from contextlib import suppress
from copy import copy
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import requests
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank, note
from grpokit.engines.vllm_local import Output
from grpokit.errors import InputError
from grpokit.models.adapters import vllm_rank
from grpokit.models.weights import checkpoint_weights, gather_trained, write_weights
from grpokit.types import Model

_SERVE = "VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --logprobs-mode processed_logprobs"


def _command(rank: int | None) -> str:
    if rank:
        return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {_SERVE} --enable-lora --max-lora-rank {rank}"
    return f"""{_SERVE} --weight-transfer-config '{{"backend": "nccl"}}'"""


def _health(address: str) -> int | None:
    """Return the status of the server's own check, or None while it is not up."""
    with suppress(requests.RequestException):
        status = requests.get(f"{address}/health", timeout=10).status_code
        if status < 500:
            return status
    return None


def _fault(address: str, seconds: float, rank: int | None) -> str | None:
    """Wait up to `seconds` for the server, and return why it cannot be used, or None if it can."""
    deadline = time.monotonic() + seconds
    status = _health(address)
    if status is None:
        note(f"Waiting up to {seconds:g} s for the vLLM server...")
    while status is None and time.monotonic() < deadline:
        time.sleep(1)
        status = _health(address)
    if status != 200:  # TRL would go on asking for ever
        return f"its /health answers with status {status}" if status else "nothing answers there"
    try:
        info = requests.get(f"{address}/server_info", params={"config_format": "json"}, timeout=120).json()
        mode = info["vllm_config"]["model_config"]["logprobs_mode"]
        lora = info["vllm_config"].get("lora_config")
    except (requests.RequestException, KeyError, TypeError):
        return "the server does not show its settings, so it is not in the mode that takes new weights"
    if mode != "processed_logprobs":
        return "the server's log-probabilities would ignore the temperature"
    if rank and (lora or {}).get("max_lora_rank", 0) < rank:
        return "the server has no room for this adapter"
    return None


def require_server(address: str, seconds: float, rank: int | None) -> None:
    """Refuse a server that cannot take an adapter of this rank, or whole weights where that is None."""
    if fault := _fault(address, seconds, rank):
        raise InputError(f"vllm_server_base_url: {fault}. Check the address, and start it with: {_command(rank)}")


def _with_placeholders(features: dict[str, Any] | None, prompt: list[int], image_token: int) -> dict[str, Any] | None:
    """Return the features of a prompt's images, with the offset and the length of each image's tokens."""
    if features is None:
        return None
    groups = groupby(range(len(prompt)), lambda index: prompt[index] == image_token)
    runs = [list(run) for is_image, run in groups if is_image]
    if len(runs) != len(features["mm_placeholders"]["image"]):
        raise InputError("A vLLM server needs one run of tokens for each image. Leave vllm_server_base_url out.")
    placeholders = [{"offset": run[0], "length": len(run)} for run in runs]
    return features | {"mm_placeholders": {"image": placeholders}}


class VllmServer:
    """A connection to a vLLM server, through TRL's client.

    Every rank calls each method, and the first rank talks to the server for all of them.
    """

    can_unfilter = False

    def __init__(self, config: SharedConfig, model: Model) -> None:
        from trl.generation.vllm_client import VLLMClient

        address = str(config.vllm_server_base_url)
        options = config.trl_options
        self._lora_rank = vllm_rank(config) if hasattr(model, "peft_config") else None
        require_server(address, options.get("vllm_server_timeout", 240), self._lora_rank)
        self._adapter: str | None = None
        self._shared_folder = Path(config.output_dir).absolute().parent
        if is_main_rank():
            self._client = VLLMClient(address, group_port=options.get("vllm_group_port", 51216))
            if not self._lora_rank:
                self._client.init_communicator(device=PartialState().device)

    def sleep(self) -> None:
        """Do nothing, because a server has devices of its own."""

    wake_up = sleep

    def _post(self, route: str, **body: str) -> requests.Response:
        return requests.post(f"{self._client.base_url}/v1/{route}", json=body, timeout=600)

    def _send_adapter(self, model: Model) -> str | None:
        """Save the adapter and have the server load it. Return the server's error, if there is one.

        The server takes only a path. The files lie beside `output_dir`, which several machines already have to share.
        """
        weights = gather_trained(model)
        name = f"grpokit-{uuid.uuid4().hex}"
        if not is_main_rank():
            return None
        self._shared_folder.mkdir(parents=True, exist_ok=True)
        self._folder = TemporaryDirectory(prefix=".adapter-", dir=self._shared_folder, ignore_cleanup_errors=True)
        write_weights(model, weights, Path(self._folder.name))
        if self._adapter:
            self._post("unload_lora_adapter", lora_name=self._adapter)
        answer = self._post("load_lora_adapter", lora_name=name, lora_path=self._folder.name)
        self._adapter = name
        return None if answer.ok else answer.text[:300]

    def load(self, model: Model) -> None:
        """Give the server the present adapter, or the whole weights of a model that has none."""
        if self._lora_rank:
            fault = gather_object([self._send_adapter(model)])[0]
            if fault:
                raise InputError(
                    f"vllm_server_base_url: the server refuses the adapter ({fault}). It must be able to read "
                    f"{self._shared_folder}, and be started with: {_command(self._lora_rank)}"
                )
            return
        # The types are read each time, because mixed precision changes them.
        shapes = [
            (name, str(weight.dtype).removeprefix("torch."), list(weight.shape))
            for name, weight in checkpoint_weights(model)
        ]
        if is_main_rank():
            self._client.update_named_params(shapes, checkpoint_weights(model))
            self._client.reset_prefix_cache()
        else:
            for _ in checkpoint_weights(model):  # sharded weights need every rank
                pass

    def _ask(self, rows: list[tuple[list[int], list[Any]]], options: dict[str, Any], image_token: Any) -> list[Output]:
        prompts = [ids for ids, _ in rows]
        images = [prompt_images for _, prompt_images in rows]
        features = None
        if any(images):
            pairs = zip(self._client.image_features(images), prompts, strict=True)
            features = [_with_placeholders(found, ids, image_token) for found, ids in pairs]
        client = copy(self._client)
        client.model = self._adapter or client.model
        answer = client.generate(prompts, features, generation_kwargs=options)
        logprobs = [[math.nan if best is None else best for best, *_ in row] for row in answer["logprobs"]]
        return list(zip(answer["prompt_ids"], answer["completion_ids"], logprobs, strict=True))

    def generate(
        self, prompts: list[list[int]], images: list[list[Any]], options: dict[str, Any], _: bool, image_token: object
    ) -> list[Output]:
        rows = gather_object(list(zip(prompts, images, strict=True)))  # every rank has the same number
        (outputs,) = broadcast_object_list([self._ask(rows, options, image_token) if is_main_rank() else None])
        first = PartialState().process_index * len(prompts)
        return outputs[first : first + len(prompts)]

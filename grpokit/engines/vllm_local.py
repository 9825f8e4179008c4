"""vLLM in the training process: the one inside Unsloth's `fast_inference`, or one that we start beside the model."""

import gc
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import PartialState

from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError
from grpokit.models.adapters import vllm_rank
from grpokit.models.proofs import ProofError
from grpokit.models.source import sequence_limit
from grpokit.models.weights import checkpoint_weights, gather_trained, write_weights
from grpokit.types import Model
from grpokit.upstream.overrides import can_report_unfiltered, reporting_unfiltered
from grpokit.upstream.workarounds import lora_request, start_on_this_rank

Output = tuple[list[int], list[int], list[float]]  # the prompt as vLLM read it, the tokens, their log-probabilities


def _start(config: SharedConfig, model: Model, group_size: int) -> Any:
    """Start vLLM on this rank's device. `group_size` ranks share one copy of the model."""
    from vllm import LLM

    state = PartialState()
    options = config.trl_options
    if state.num_processes % group_size:
        raise InputError(f"trl_options: vllm_tensor_parallel_size must divide the {state.num_processes} processes")
    adapter = {"enable_lora": True, "max_lora_rank": vllm_rank(config)} if hasattr(model, "peft_config") else {}
    sequences = config.per_device_train_batch_size * config.gradient_accumulation_steps * group_size
    return LLM(
        model=model.name_or_path,
        revision=config.revision,
        trust_remote_code=config.trust_remote_code,
        model_impl=options.get("vllm_model_impl", "vllm"),
        quantization="bitsandbytes" if config.load_in_4bit else None,
        **({} if config.dtype == "auto" else {"dtype": config.dtype}),
        **adapter,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=group_size,
        seed=config.seed + state.process_index // group_size,  # ranks that share a model must draw alike
        gpu_memory_utilization=config.gpu_memory_utilization,
        enable_sleep_mode=options.get("vllm_enable_sleep_mode", False),
        max_model_len=sequence_limit(config, model.config),
        max_num_seqs=max(sequences, 64),
        max_num_batched_tokens=4096,
        logprobs_mode="processed_logprobs",
    )


class LocalVllm:
    """A vLLM instance in this process, which may sleep between calls to give its memory to training."""

    def __init__(self, config: SharedConfig, model: Model) -> None:
        group_size = config.trl_options.get("vllm_tensor_parallel_size", 1)
        self._is_unsloths = hasattr(model, "vllm_engine")
        self._processor_options = config.processor_options
        if self._is_unsloths and group_size > 1:
            raise InputError("Unsloth's vLLM takes no vllm_tensor_parallel_size. Set backend: transformers")
        if self._is_unsloths:
            self.llm = model.vllm_engine
        else:
            self.llm = start_on_this_rank(partial(_start, config, model, group_size))
        self._group = torch.distributed.new_subgroups(group_size)[0] if group_size > 1 else None
        self._adapter: Any = None
        self._folder = TemporaryDirectory(prefix="grpokit-", ignore_cleanup_errors=True)
        settings = self.llm.llm_engine.vllm_config.model_config
        self._sleeps = settings.enable_sleep_mode
        self.can_unfilter = can_report_unfiltered(self.llm)
        self.sleep()
        needed = sequence_limit(config, model.config)
        if settings.max_model_len < needed:  # Unsloth shortens it to fit the memory
            raise ProofError(f"it has room for {settings.max_model_len:,} tokens a sequence, and needs {needed:,}")

    def sleep(self) -> None:
        if self._sleeps:
            self.llm.sleep(level=1)

    def wake_up(self) -> None:
        if self._sleeps:
            gc.collect()
            torch.cuda.empty_cache()
            self.llm.wake_up()

    def load(self, model: Model) -> None:
        """Give vLLM the present adapter, or the whole weights of a model that has none. Every rank calls this."""
        if self._is_unsloths:
            self._adapter = lora_request(model, self._folder.name)
        elif hasattr(model, "peft_config"):
            from vllm.lora.request import LoRARequest

            write_weights(model, gather_trained(model, on_every_rank=True), Path(self._folder.name))
            number = self._adapter.lora_int_id + 1 if self._adapter else 1  # vLLM reads the files once for each number
            self._adapter = LoRARequest(f"policy-{number}", number, self._folder.name)
        else:
            for weight in checkpoint_weights(model):
                self.llm.apply_model(lambda vllm_model, weight=weight: vllm_model.load_weights([weight]))
        self.llm.reset_prefix_cache()

    def generate(
        self, prompts: list[list[int]], images: list[list[Any]], options: dict[str, Any], unfilters: bool, _: object
    ) -> list[Output]:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        requests: list[dict[str, Any]] = [{"prompt_token_ids": ids} for ids in prompts]
        for request, prompt_images in zip(requests, images, strict=True):
            if prompt_images:
                request["multi_modal_data"] = {"image": prompt_images}
                request["mm_processor_kwargs"] = dict(self._processor_options)
        first = 0
        if self._group:
            # The ranks of a tensor-parallel group must all make the same call. Each has as many prompts.
            parts: list[Any] = [None] * self._group.size()
            torch.distributed.all_gather_object(parts, requests, self._group)
            requests = [request for part in parts for request in part]
            first = self._group.rank() * len(prompts)
        changes: dict[str, Any] = {"temperature": 1.0} if unfilters else {}
        if constraint := options.get("structured_outputs"):
            changes["structured_outputs"] = StructuredOutputsParams(**constraint)
        with reporting_unfiltered(self.llm, options["temperature"]) if unfilters else nullcontext():
            results = self.llm.generate(
                requests, SamplingParams(**options | changes), use_tqdm=False, lora_request=self._adapter
            )
        outputs = []
        for result in results[first : first + len(prompts)]:
            ids = list(result.outputs[0].token_ids)
            steps = result.outputs[0].logprobs
            logprobs = [step[token].logprob for token, step in zip(ids, steps, strict=True)]
            outputs.append((list(result.prompt_token_ids), ids, logprobs))
        return outputs

"""Stands in for the vLLM inside Unsloth, so that Unsloth's real code around it can run on a CPU."""

import inspect
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

BROKEN = -1  # in place of a context: vLLM does not start


class Engine:
    shared_weights = True

    def __init__(self, context):
        self.calls = []
        settings = SimpleNamespace(max_model_len=context, enable_sleep_mode=True)
        self.llm_engine = SimpleNamespace(vllm_config=SimpleNamespace(model_config=settings, lora_config=True))

    def generate(self, prompts, sampling_params, use_tqdm, lora_request):
        self.calls.append({"adapter": lora_request.id, "tensors": sorted(lora_request.lora_tensors)})
        self.calls[-1]["ends"] = sampling_params["stop_token_ids"]
        replies = ([200 + row, 2] for row in range(len(prompts)))
        logprobs = [defaultdict(lambda: SimpleNamespace(logprob=-6.0))] * 2
        outputs = (SimpleNamespace(token_ids=ids, logprobs=logprobs) for ids in replies)
        return [SimpleNamespace(outputs=[output], **prompt) for prompt, output in zip(prompts, outputs, strict=True)]

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.calls.append("sleep")

    def wake_up(self):
        self.calls.append("wake")


@contextmanager
def shared_vllm(context):
    from unsloth import FastLanguageModel, FastVisionModel
    from unsloth_zoo import vllm_utils  # it must not find the module below

    vllm_utils.LORA_REQUEST_ID = 1  # as it does when it starts vLLM
    engine = Engine(context)

    def with_engine(load, **arguments):
        sequences = arguments.pop("max_num_seqs", None)  # only a real start of vLLM takes it
        model, tokenizer = load(**arguments | {"fast_inference": False})
        if arguments["fast_inference"]:
            if context == BROKEN:
                raise RuntimeError("No available memory for the cache blocks")
            assert sequences == 64
            assert "image" not in vllm_utils._get_multimodal_engine_args(model.config, True)["limit_mm_per_prompt"]
            assert "max_num_seqs" in inspect.signature(vllm_utils.load_vllm).parameters
            assert "UNSLOTH_VLLM_NO_FLASHINFER" in inspect.getsource(vllm_utils)
            assert vllm_utils._merged_rollout_mode() is None
            model.generation_config.eos_token_id = 2  # a model that is rebuilt from vLLM's knows config.json alone
            model.vllm_engine, model.fast_generate, model.fast_generate_batches = engine, None, None
        return model, tokenizer

    request = SimpleNamespace(LoRARequest=lambda name, number, **parts: SimpleNamespace(id=number, **parts))
    sys.modules["vllm.lora.request"] = request
    sys.modules["vllm.sampling_params"] = SimpleNamespace(SamplingParams=dict, StructuredOutputsParams=dict)
    with (
        mock.patch("grpokit.models.plan._why_no_vllm", return_value=None),
        mock.patch.object(
            FastLanguageModel, "from_pretrained", partial(with_engine, FastLanguageModel.from_pretrained)
        ),
        mock.patch.object(FastVisionModel, "from_pretrained", partial(with_engine, FastVisionModel.from_pretrained)),
        mock.patch("grpokit.rollout.sampler.prove_engine", return_value=""),  # its replies are fixed
    ):
        yield engine

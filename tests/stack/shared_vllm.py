"""Stands in for the vLLM inside Unsloth, so that Unsloth's and TRL's real code around it can run on a CPU."""

import inspect
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock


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
        logprobs = [{0: SimpleNamespace(rank=1, logprob=-6.0)}] * 2
        outputs = (SimpleNamespace(token_ids=ids, logprobs=logprobs) for ids in replies)
        return [SimpleNamespace(outputs=[output], **prompt) for prompt, output in zip(prompts, outputs, strict=True)]

    def sleep(self, level):
        self.calls.append("sleep")

    def wake_up(self, tags=None):
        self.calls.append("wake")


@contextmanager
def shared_vllm(context):
    from trl.generation import vllm_generation
    from unsloth import FastLanguageModel, FastVisionModel
    from unsloth_zoo import vllm_utils  # it must not find the module below

    vllm_utils.LORA_REQUEST_ID = 1  # as it does when it starts vLLM
    engine = Engine(context)

    def with_engine(load, **arguments):
        sequences = arguments.pop("max_num_seqs", None)  # only a real start of vLLM takes it
        model, tokenizer = load(**arguments | {"fast_inference": False})
        if arguments["fast_inference"]:
            assert sequences == 64
            assert "max_num_seqs" in inspect.signature(vllm_utils.load_vllm).parameters
            assert "UNSLOTH_VLLM_NO_FLASHINFER" in inspect.getsource(vllm_utils)
            assert vllm_utils._merged_rollout_mode() is None
            model.generation_config.eos_token_id = 2  # a model that is rebuilt from vLLM's knows config.json alone
            model.vllm_engine, model.fast_generate, model.fast_generate_batches = engine, None, None
        return model, tokenizer

    request = SimpleNamespace(LoRARequest=lambda name, number, **parts: SimpleNamespace(id=number, **parts))
    sys.modules["vllm.lora.request"] = request
    with (
        mock.patch("grpokit.models.plan._why_no_vllm", return_value=None),
        mock.patch.object(
            FastLanguageModel, "from_pretrained", partial(with_engine, FastLanguageModel.from_pretrained)
        ),
        mock.patch.object(FastVisionModel, "from_pretrained", partial(with_engine, FastVisionModel.from_pretrained)),
        mock.patch.multiple(vllm_generation, is_vllm_available=lambda: True, SamplingParams=dict, create=True),
    ):
        yield engine

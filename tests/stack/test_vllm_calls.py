"""Our vLLM engine, against stand-ins that have the real signatures. Any CPU runs these."""

import ast
import threading
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import vllm
from trl.generation import vllm_client

from conf_train import load_config
from grpokit.engines import vllm_server
from grpokit.engines.grammar import Grammar
from grpokit.engines.output_constraints import OutputConstraint, write_grammar
from grpokit.models import plan
from grpokit.rollout import sampler
from grpokit.tokens.chat_template import PromptCodec
from tests.images.tiny_vision import FAMILIES, make_vision_model, save_vision_model, write_pictured
from tests.tiny import ROOT, make_tokenizer, read_lines


def vllm_class(file, name):
    module = ast.parse((Path(find_spec("vllm").origin).parent / file).read_bytes())
    return next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)


def fields(file, name):
    return {node.target.id for node in vllm_class(file, name).body if isinstance(node, ast.AnnAssign)}


@pytest.fixture
def llm(monkeypatch):
    """Stands in for `vllm.LLM`, and makes the plan choose it. Its replies are fixed, so it is spared the proof."""

    def generate(prompts, sampling_params, **kwargs):
        rows = [[200 + row, 2] for row in range(len(prompts))]
        outputs = [
            SimpleNamespace(token_ids=ids, logprobs=[{t: SimpleNamespace(logprob=-6.0)} for t in ids]) for ids in rows
        ]
        return [SimpleNamespace(outputs=[output], **prompt) for prompt, output in zip(prompts, outputs, strict=True)]

    stand_in = mock.Mock()
    stand_in.return_value.generate.side_effect = generate
    monkeypatch.setattr(plan, "_why_no_vllm", lambda *arguments: None)
    stand_in.return_value.llm_engine.vllm_config.model_config = SimpleNamespace(
        max_model_len=9999, enable_sleep_mode=True
    )
    monkeypatch.setattr(sampler, "prove_engine", lambda *arguments: "")
    monkeypatch.setattr(vllm, "LLM", stand_in, raising=False)
    return stand_in


def test_our_settings_arrive_under_vllms_names_and_weights_are_synced_first(llm, train):
    run = train(gpu_memory_utilization=0.37, temperature=0.6, suppress_tokens=[9], eval_fraction=0.02)
    assert llm.call_args.kwargs["gpu_memory_utilization"] == 0.37
    assert set(llm.call_args.kwargs) <= fields("engine/arg_utils.py", "EngineArgs")

    calls = [call.args[1] for call in llm.return_value.generate.call_args_list]
    scores = [(0, 12), (0, 48)]  # the held-out rows, and the ordinary questions
    assert [(each.temperature, each.max_tokens) for each in calls] == [*scores, (0.6, 12), (0.6, 12), *scores]
    for params in calls:
        assert (params.logit_bias, params.stop_token_ids) == ({9: -100}, [2, *range(100, 130)])
    order = [call[0] for call in llm.return_value.mock_calls if call[0] in ("generate", "reset_prefix_cache")]
    sync = "reset_prefix_cache"  # with which it ends
    assert order == [sync, *["generate"] * 3, sync, "generate", sync, *["generate"] * 2]  # once for each version
    assert "sampling/sampling_logp_difference/mean" not in read_lines(run / "metrics.jsonl")[0]  # it filtered them


def test_it_sleeps_once_a_round_and_not_after_each_turn(llm, train):
    train(environment=f"{ROOT}/tests/rollout/scripted.py:Endless", max_turns=3, max_seq_length=600)
    order = [call[0] for call in llm.return_value.mock_calls if call[0] in ("generate", "sleep", "wake_up")]
    assert order == ["sleep", "wake_up", "sleep", *["wake_up", *["generate"] * 3, "sleep"] * 2]  # the proof comes first


def test_a_failed_start_names_the_way_to_run_without_it(llm, train, refusal):
    llm.side_effect = RuntimeError("Engine core initialization failed")
    message = refusal(train, use_vllm=True)
    assert "vLLM fails here (RuntimeError: Engine core" in message
    assert "--use_vllm false" in message


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(vllm_server, "require_server", lambda *arguments: None)
    client = mock.create_autospec(vllm_client.VLLMClient)
    monkeypatch.setattr(vllm_client, "VLLMClient", client)
    monkeypatch.setattr(vllm_server, "copy", lambda each: each)
    client.return_value.model = "base"
    client.return_value.generate.side_effect = lambda prompts, features=None, **options: {
        "prompt_ids": prompts,
        "completion_ids": [[200 + row, 2] for row in range(len(prompts))],
        "logprobs": [[[-6.0], [-6.0]]] * len(prompts),
    }
    return client


def test_with_staleness_a_server_samples_during_the_update_and_gets_weights_outside_it(llm, train, client):
    server, calls = client.return_value, []
    generate = server.generate.side_effect

    def log(name):
        calls.append((name, threading.current_thread() is threading.main_thread()))

    server.update_named_params.side_effect = lambda *_: log("weights")
    server.generate.side_effect = lambda prompts, features, **options: log("sample") or generate(prompts)
    train(vllm_server_base_url="http://127.0.0.1:9", max_staleness=1, beta=0.1, full_finetuning=True)
    assert calls == [("weights", True), ("sample", True), ("sample", False), ("weights", True), ("sample", False)]


def test_a_separate_server_gets_fresh_weights_and_our_settings(llm, train, client):
    server, synced = client.return_value, []
    server.update_named_params.side_effect = lambda metadata, weights: synced.append(dict(weights))
    run = train(vllm_server_base_url="http://127.0.0.1:9", temperature=0.6, full_finetuning=True)
    assert read_lines(run / "metrics.jsonl")[0]["sampling/importance_sampling_ratio/max"] <= 3
    assert (client.call_args.args[0], llm.called) == ("http://127.0.0.1:9", False)
    assert server.generate.call_args.kwargs["generation_kwargs"]["temperature"] == 0.6
    first, second = (weights["model.layers.0.mlp.up_proj.weight"] for weights in synced)
    assert not first.equal(second)


def test_the_model_runner_of_a_gpu_has_what_we_change_for_unfiltered_logprobs():
    """vLLM has two runners, and test_vllm.py runs the other."""
    runner = ast.unparse(vllm_class("v1/worker/gpu/model_runner.py", "GPUModelRunner"))
    sampler = ast.unparse(vllm_class("v1/worker/gpu/sample/sampler.py", "Sampler"))
    assert all(
        part in runner
        for part in ("self.sampler = ", "def get_model(", "self.model.compute_logits(sample_hidden_states)")
    )
    assert "if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:" in sampler


def test_vllm_has_the_switches_that_we_set_and_read():
    assert '"VLLM_USE_FLASHINFER_SAMPLER"' in (Path(find_spec("vllm").origin).parent / "envs.py").read_text()
    assert "logprobs_mode" in fields("config/model.py", "ModelConfig")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_arrives_as_one_placeholder_with_the_processors_options(llm, train, tmp_path, family):
    """vLLM expands the placeholders of any prompt. The stand-in has the model's own processor do that."""
    processor, reply = make_vision_model(family)[1], llm.return_value.generate.side_effect

    def expanding(prompts, params, **kwargs):
        assert all(set(prompt) <= {"prompt_token_ids", "multi_modal_data", "mm_processor_kwargs"} for prompt in prompts)
        assert all(prompt["mm_processor_kwargs"] == {"do_rescale": True} for prompt in prompts)
        texts = [processor.tokenizer.decode(prompt["prompt_token_ids"]) for prompt in prompts]
        images = [prompt["multi_modal_data"]["image"] for prompt in prompts]
        ids = (processor(text=text, images=image)["input_ids"][0] for text, image in zip(texts, images, strict=True))
        return reply([{"prompt_token_ids": each} for each in ids], params, **kwargs)

    llm.return_value.generate.side_effect = expanding
    keys = {"model_name": save_vision_model(tmp_path / "model", family), "train_data_path": write_pictured(tmp_path, 3)}
    run = train(**keys, processor_options={"do_rescale": True})
    assert len(read_lines(run / "metrics.jsonl")) == 2
    assert "mm_processor_kwargs" in fields("inputs/llm.py", "_PromptOptions")


def test_vllm_takes_our_grammar_to_llguidance(tiny_model):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output.backend_guidance import validate_guidance_grammar
    from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

    codec = PromptCodec(make_tokenizer(), load_config(model_name=tiny_model, train_data_path="-"))
    text = write_grammar(OutputConstraint({"type": "object"}, [{"name": "look"}]), codec, False)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(grammar=text))
    with pytest.raises(Exception, match="rammar"):  # upon which vLLM's `auto` goes on to llguidance
        validate_xgrammar_grammar(params)
    validate_guidance_grammar(params)


def test_a_grammar_may_end_in_a_token_that_the_tokenizer_does_not_call_its_end():
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer

    tokenizer = make_tokenizer()
    text = Grammar('start: "no"', tokenizer).ending_in([tokenizer.eos_token_id, tokenizer.bos_token_id])
    matcher = LLMatcher(from_tokenizer(tokenizer), text)  # as vLLM makes it
    assert matcher.consume_tokens(tokenizer.encode("no", add_special_tokens=False))
    assert [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias] == [1, 2]


def test_log_probabilities_under_a_grammar_are_not_taken_for_the_models(llm, train):
    def agent(client):
        form = {"type": "json_object"}
        client.chat.completions.create(
            model="-", messages=[{"role": "user", "content": "Hi"}], response_format=form, stop="END"
        )

    (metrics,) = read_lines(train(agent=agent, max_steps=1) / "metrics.jsonl")
    params = llm.return_value.generate.call_args.args[1]
    assert ("%json" in params.structured_outputs.grammar, params.stop) == (True, ["END"])
    assert (metrics["grad_norm"] > 0, "sampling/sampling_logp_difference/mean" in metrics) == (True, False)

"""Real vLLM, in its CPU build, colocated through TRL."""

import json
import os
from dataclasses import replace

import pytest
import torch

from grpokit.cli.main import main
from grpokit.models import plan
from grpokit.rollout.native import NativeEngine
from grpokit.training import base
from tests.recipes.keys import recipe_keys, run
from tests.tiny import ROOT, read_lines, save_model

GAP = "sampling/sampling_logp_difference/mean"
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", MASTER_ADDR="127.0.0.1")
pytestmark = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="vllm-cpu needs AVX2")


@pytest.fixture
def samplers(monkeypatch):
    """Let vLLM run here, and collect the sampler of each run."""
    from trl.generation import vllm_generation
    from vllm import LLM
    from vllm.model_executor.layers import utils

    def keep_plain_weights(layer, remove_weight):  # the CPU build would pack them once, and never see an update
        layer.cpu_linear = torch.nn.functional.linear

    made, make_sampler = [], base.make_sampler
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", keep_plain_weights)
    monkeypatch.setattr(vllm_generation, "LLM", lambda **options: LLM(**options, enforce_eager=True, dtype="float32"))
    monkeypatch.setattr(plan, "_why_no_vllm", lambda *arguments: None)
    monkeypatch.setattr(base, "make_sampler", lambda *arguments: made.append(make_sampler(*arguments)) or made[-1])
    return made


def test_it_samples_as_told_from_fresh_weights_after_a_step_and_a_resume(samplers, train, tmp_path, capsys):
    keys = {"model_name": save_model(tmp_path / "model", head_dim=32), "rollout_engine": "vllm", "temperature": 0.7}
    keys |= {"top_k": 5, "top_p": 0.9, "min_p": 0.05, "eval_fraction": 0.02}  # the gap must not show these
    keys |= {"environment": f"{ROOT}/tests/rollout/scripted.py:Endless", "max_turns": 3, "max_seq_length": 600}
    train(**keys, lr_scheduler_type="constant", gpu_memory_utilization=0.1)
    folder = train(**keys, lr_scheduler_type="constant", gpu_memory_utilization=0.1, max_steps=3)
    gaps = [row[GAP] for row in read_lines(folder / "metrics.jsonl")]
    assert (len(gaps), max(gaps) < 1e-3) == (3, True)

    sampler, prompts = samplers[-1], [[1, 40, 41, token] for token in range(200, 216)]
    assert sampler.engine.name == "vllm"
    greedy = replace(sampler.sampling.greedy(), max_tokens=24)
    theirs, ours = (engine.generate(prompts, greedy) for engine in (sampler.engine, NativeEngine(sampler.model)))
    assert [done.token_ids for done in theirs] == [done.token_ids for done in ours]
    assert len({done.token_ids[-1] for done in theirs} & set(greedy.end_tokens)) > 1
    with sampler.model.disable_adapter():  # so stale weights would have shown
        assert NativeEngine(sampler.model).generate(prompts, greedy)[0].logprobs != pytest.approx(
            ours[0].logprobs, abs=0.1
        )

    trusted = ["--config", str(folder / "config.yaml"), "--trust_remote_code"]
    main(["eval", *trusted, "--adapter", str(folder), "--out", str(tmp_path / "s.json")])
    assert "Sampling with vLLM" in capsys.readouterr().err
    scored, after = (
        json.loads(file.read_text())["problems"] for file in (tmp_path / "s.json", folder / "eval_after.json")
    )
    assert scored == after
    assert {len(result["completion"]) for result in scored} == {6}  # three turns, each with its answer

    def drawn(**options):
        return {
            done.token_ids[0]
            for done in sampler.generate(prompts[:1] * 100, replace(greedy, max_tokens=1, temperature=1.0, **options))
        }

    probabilities, ranked = sampler.model(torch.tensor(prompts[:1])).logits[0, -1].softmax(-1).sort(descending=True)
    ranked = ranked.tolist()
    assert drawn(top_k=2) == set(ranked[:2])
    assert drawn(top_p=probabilities[:2].sum().item() - 1e-3) == set(ranked[:2])
    assert drawn(min_p=(probabilities[1] / probabilities[0]).item() - 1e-3) == set(ranked[:2])
    assert drawn(top_k=2, suppress_tokens=(ranked[0],)) == set(ranked[1:3])


@pytest.mark.slow
def test_ppo_samples_with_it_from_fresh_weights(samplers, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    run(recipe_keys("ppo", model, tmp_path, rollout_engine="vllm", gpu_memory_utilization=0.1))
    sampler, prompts = samplers[-1], [[1, 40, 41, 200]]
    theirs, ours = (
        each.generate(prompts, sampler.sampling.greedy()) for each in (sampler.engine, NativeEngine(sampler.model))
    )
    assert (sampler.engine.name, theirs[0].token_ids) == ("vllm", ours[0].token_ids)
    assert theirs[0].logprobs == pytest.approx(ours[0].logprobs, abs=1e-3)

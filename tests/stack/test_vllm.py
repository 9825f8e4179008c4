"""Real vLLM, in its CPU build, in this process and as a server."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from grpokit.cli.main import main
from grpokit.engines.native import NativeEngine
from grpokit.models import plan
from grpokit.training import recipe_trainer
from tests.recipes.keys import recipe_keys, run
from tests.tiny import ROOT, read_lines, save_model

GAP = "sampling/sampling_logp_difference/mean"
SMALL = {"gpu_memory_utilization": 0.1, "lr_scheduler_type": "constant"}
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", MASTER_ADDR="127.0.0.1")
pytestmark = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="vllm-cpu needs AVX2")


@pytest.fixture
def samplers(monkeypatch):
    """Let vLLM run here, and collect the sampler of each run."""
    import vllm
    from vllm.model_executor.layers import utils

    def keep_plain_weights(layer, remove_weight):  # the CPU build would pack them once, and never see an update
        layer.cpu_linear = torch.nn.functional.linear

    made, make_sampler = [], recipe_trainer.make_sampler
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", keep_plain_weights)
    monkeypatch.setattr(vllm, "LLM", partial(vllm.LLM, enforce_eager=True))
    monkeypatch.setattr(plan, "_why_no_vllm", lambda *arguments: None)
    monkeypatch.setattr(
        recipe_trainer, "make_sampler", lambda *args, **kwargs: made.append(make_sampler(*args, **kwargs)) or made[-1]
    )
    return made


def gaps_of(run):
    assert json.loads((run / "run.json").read_text())["chosen"]["rollout_engine"] == "vllm"
    return [row[GAP] for row in read_lines(run / "metrics.jsonl")]


@pytest.mark.slow
def test_a_small_adapter_on_a_bfloat16_base_is_not_rounded_away(samplers, train, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    run = train(model_name=model, use_vllm=True, dtype="bfloat16", learning_rate=1e-4, max_steps=20, **SMALL)
    assert max(gaps_of(run)) < 0.05


@pytest.mark.slow
def test_full_fine_tuning_sends_the_weights(samplers, train, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    assert max(gaps_of(train(model_name=model, use_vllm=True, full_finetuning=True, **SMALL))) < 1e-3


@pytest.mark.slow
def test_a_real_server_gets_the_adapter_alone(train, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += ["--logprobs-mode=processed_logprobs", "--enable-lora", "--max-lora-rank=8"]
    command += ["--enforce-eager", "--dtype=float32", "--gpu-memory-utilization=0.1"]
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with subprocess.Popen(command, env=os.environ | switches | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        try:
            keys = {"model_name": model, "vllm_server_base_url": f"http://127.0.0.1:{port}", "temperature": 0.7}
            keys["trl_options"] = {"vllm_server_timeout": 120}
            assert max(gaps_of(train(**keys, max_steps=3))) < 1e-3
        finally:
            server.terminate()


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

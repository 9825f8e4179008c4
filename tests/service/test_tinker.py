"""Each primitive through the unmodified SDK, against the same computed directly."""

import math
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from tinker import types

from tests.service.server import KEY, assert_equal, batch, datum, serving, step
from tests.tiny import ROOT, make_model, make_tokenizer, read_lines, save_model

PROMPT = types.ModelInput.from_ints([1, 40, 41, 200])
RL = ("logprobs", "advantages")


def logprobs(model, each):
    targets = each.loss_fn_inputs["target_tokens"].to_torch()
    found = model(torch.tensor([each.model_input.to_ints()])).logits[0].log_softmax(-1)
    return found.gather(1, targets.view(len(found), -1)).view_as(targets)


def trained(model):
    return {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}


def assert_near(ours, theirs):
    ours, theirs = (torch.cat([side[name].flatten() for name in sorted(theirs)]) for side in (ours, theirs))
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def gradient(server, run):
    """With beta1 0, Adam's first moment is the gradient."""
    run.optim_step(types.AdamParams(learning_rate=0, beta1=0)).result()
    moments = server.weights(run, "optimizer.safetensors")
    return {name.removeprefix("means."): value for name, value in moments.items() if name.startswith("means.")}


def ppo(new, old, advantages):
    ratio = (new - old).exp()
    return -torch.where(advantages > 0, ratio.clamp(max=1.1), ratio.clamp(min=0.8)) * advantages


def huber(gap):
    return torch.where(gap.abs() < 1, gap**2 / 2, gap.abs() - 0.5)


@pytest.mark.parametrize(
    ("name", "inputs", "options", "formula"),
    [
        ("cross_entropy", ["weights"], {}, lambda new, w: -new * w),
        ("importance_sampling", RL, {}, lambda new, old, a: -(new - old).exp() * a),
        ("ppo", RL, {"clip_high_threshold": 1.1}, ppo),
        (
            "cispo",
            RL,
            {"clip_high_threshold": 2},
            lambda new, old, a: -(new - old).exp().clamp(max=2).detach() * new * a,
        ),
        ("dro", RL, {"beta": 0.3}, lambda new, old, a: 0.15 * (new - old) ** 2 - new * a),
        ("focal", ["weights"], {"gamma": 3}, lambda new, w: -((1 - new.exp()) ** 3) * new * w),
        ("smooth_l1", ["logprobs"], {}, lambda new, old: huber(new - old)),
        ("scaled", ["weights"], {"factor": 2}, lambda new, w: -2 * new * w),  # from the owner's file
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_loss_and_its_gradient_summed_over_two_calls(server, run, name, inputs, options, formula):
    step(run, 9)  # so that B is not zero, and A has a gradient
    model, calls = server.plain_model(run), [batch(1, *inputs), batch(2, *inputs)]
    run.forward(calls[0], name, options).result()  # adds nothing
    for data in calls:
        result, expected = run.forward_backward(data, name, options).result(), [logprobs(model, each) for each in data]
        torch.testing.assert_close([output["logprobs"].to_torch() for output in result.loss_fn_outputs], expected)
        given = [[each.loss_fn_inputs[key].to_torch() for key in inputs] for each in data]
        (loss := sum(formula(new, *own).sum() for new, own in zip(expected, given, strict=True))).backward()
        assert result.metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    assert_near(gradient(server, run), {key: value.grad for key, value in trained(model).items()})


def test_the_contrastive_loss_takes_candidates_dense_or_sparse(server, run):
    candidates = torch.randint(1, 384, (9, 8), generator=torch.Generator().manual_seed(0))
    data = [
        datum(0, 9, "weights", target_tokens=candidates),
        datum(1, 9, "weights", target_tokens=candidates * (torch.arange(8) < 1)),
    ]
    assert data[1].loss_fn_inputs["target_tokens"].sparse_crow_indices
    result = run.forward(data, "contrastive", {"temperature": 0.5}).result()
    losses = [
        torch.nn.functional.cross_entropy(2 * logprobs(make_model(), each), torch.zeros(9).long(), reduction="none")
        for each in data
    ]
    expected = sum(own @ each.loss_fn_inputs["weights"].to_torch() for own, each in zip(losses, data, strict=True))
    assert result.metrics["loss:sum"] == pytest.approx(expected.item(), rel=1e-5)
    assert result.loss_fn_outputs[0]["logprobs"].shape == [9, 8]


def test_a_custom_loss_that_the_client_computes(server, run):
    def across_data(data, found):
        return (found[0].sum() - found[1].mean()).square() + found[2].sum(), {"mine": 7.0}

    step(run, 9)
    model, data = server.plain_model(run), batch(1)
    assert run.forward_backward_custom(data, across_data).result().metrics["mine"] == 7
    across_data(data, [logprobs(model, each) for each in data])[0].backward()
    assert_near(gradient(server, run), {key: value.grad for key, value in trained(model).items()})


def test_updates_equal_torchs_adamw(server, run):
    model = server.plain_model(run)
    start = {name: value.detach().clone() for name, value in trained(model).items()}
    optimiser = torch.optim.AdamW(trained(model).values(), 0.01, (0.8, 0.9), eps=1e-2, weight_decay=0.1)
    params = types.AdamParams(learning_rate=0.01, beta1=0.8, beta2=0.9, eps=1e-2, weight_decay=0.1, grad_clip_norm=5)
    for seed in range(3):
        sum(-logprobs(model, each) @ each.loss_fn_inputs["weights"].to_torch() for each in batch(seed)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained(model).values(), 5).item()
        optimiser.step()
        optimiser.zero_grad()
        run.forward_backward(batch(seed), "cross_entropy")
        assert run.optim_step(params).result().metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    changes = ({name: side[name] - start[name] for name in start} for side in (server.weights(run), trained(model)))
    assert_near(*changes)


def test_two_interleaved_runs_each_equal_the_same_run_alone(server, client):
    shapes = [{"rank": 2, "seed": 1, "train_mlp": False, "train_unembed": False}, {"rank": 8, "seed": 2}]
    alone, together = (
        [client.create_lora_training_client(server.model, **shape).result() for shape in shapes] for _ in "ab"
    )
    for number, run in enumerate(alone):
        for seed in range(3):
            step(run, seed + number)
    for seed in range(3):
        for number, run in enumerate(together):
            run.forward_backward(batch(seed + number), "cross_entropy").result()
        for run in together:
            run.optim_step(types.AdamParams(learning_rate=0.01)).result()
    assert_equal(list(map(server.weights, alone)), list(map(server.weights, together)))
    assert all("self_attn" in name for name in server.weights(alone[0]))


def test_a_saved_run_goes_on_exactly_with_its_optimiser_and_is_listed(server, client, run):
    step(run, 0)
    path = run.save_state("one", user_metadata={"note": "n"}).result().path
    resumed = client.create_training_client_from_state_with_optimizer(path).result()
    fresh = client.create_training_client_from_state(path).result()
    assert_equal(server.weights(fresh), server.weights(run))
    for each in (run, resumed, fresh):
        step(each, 1)
    assert_equal(server.weights(resumed), server.weights(run))
    with pytest.raises(AssertionError):
        assert_equal(server.weights(fresh), server.weights(run))

    rest, for_sampler = server.rest(), run.save_weights_for_sampler("s").result().path
    listed = {each.tinker_path: each for each in rest.list_checkpoints(run.model_id).result().checkpoints}
    assert (listed[path].user_metadata, listed[for_sampler].checkpoint_type) == ({"note": "n"}, "sampler")
    assert run.model_id in [each.training_run_id for each in rest.list_training_runs().result().training_runs]
    assert rest.get_training_run(run.model_id).result().last_sampler_checkpoint.tinker_path == for_sampler
    assert rest.get_weights_info_by_tinker_path(path).result().lora_rank == resumed.get_info().lora_rank == 4
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert path not in [each.tinker_path for each in rest.list_user_checkpoints().result().checkpoints]
    assert [model.model_name for model in rest.get_server_capabilities().result().supported_models] == [server.model]


def test_a_sampler_keeps_its_weights_and_reports_their_log_probabilities(server, client, run):
    step(run, 0, rate=0.05)
    model, path = server.plain_model(run), run.save_weights_for_sampler("kept").result().path
    samplers = [run.save_weights_and_get_sampling_client().result(), client.create_sampling_client(path).result()]
    step(run, 1, rate=0.05)
    server.rest().delete_checkpoint_from_tinker_path(path).result()
    for sampler, plain in zip(
        [*samplers, client.create_sampling_client(base_model=server.model).result()],
        [model, model, make_model()],
        strict=True,
    ):
        result = sampler.sample(PROMPT, 3, types.SamplingParams(max_tokens=6), include_prompt_logprobs=True).result()
        for sample in result.sequences:
            ids = PROMPT.to_ints() + sample.tokens
            expected = logprobs(plain, types.Datum(types.ModelInput.from_ints(ids[:-1]), {"target_tokens": ids[1:]}))
            assert result.prompt_logprobs[1:] + sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert sampler.compute_logprobs(PROMPT, 1).result() == [None] * 3 + result.prompt_logprobs[-1:]


def test_seeds_and_stops(server, client):
    sampler, tokenizer = client.create_sampling_client(base_model=server.model).result(), make_tokenizer()

    def ask(count=1, **params):
        return sampler.sample(PROMPT, count, types.SamplingParams(**{"max_tokens": 20, "stop": []} | params))

    futures = [ask(4, seed=seed) for seed in (1, None, 2, 1, None)]
    drawn = [str([sample.tokens for sample in future.result().sequences]) for future in futures]
    assert (drawn[0] == drawn[3], len(set(drawn))) == (True, 4)

    (whole,) = ask(temperature=0).result().sequences
    assert (len(whole.tokens), whole.stop_reason) == (20, "length")
    assert ask(top_k=1).result().sequences[0].tokens == whole.tokens
    (ended,) = ask(temperature=0, stop=None, max_tokens=None).result().sequences
    first = next(n for n in range(len(ended.tokens) - 1) if tokenizer.decode(whole.tokens[n : n + 2]).isascii())
    stops = {first + 2: [tokenizer.decode(whole.tokens[first : first + 2])], 1: whole.tokens[:1]}
    for length, stop in stops.items():
        (cut,) = ask(temperature=0, stop=stop).result().sequences
        assert (cut.tokens, len(cut.logprobs), cut.stop_reason) == (whole.tokens[:length], length, "stop")


def test_a_model_that_our_engine_cannot_serve_trains_and_samples(tiny_model, tmp_path):
    with (
        serving(save_model(tmp_path / "m", "gemma2"), tmp_path, gradient_checkpointing=True) as server,
        server.client() as client,
    ):
        run = client.create_lora_training_client(server.model, rank=2).result()
        found = [output["logprobs"].to_torch() for output in step(run, 0)[0].loss_fn_outputs]
        torch.testing.assert_close(found, [logprobs(make_model("gemma2"), each) for each in batch(0)])
        sampler = run.save_weights_and_get_sampling_client().result()
        (sample,) = sampler.sample(PROMPT, 1, types.SamplingParams(max_tokens=4)).result().sequences
        again = sampler.compute_logprobs(types.ModelInput.from_ints(PROMPT.to_ints() + sample.tokens)).result()
        assert sample.logprobs == pytest.approx(again[4:], abs=1e-5)


def test_the_example_loop_raises_a_reward(server, keys, tmp_path):
    toys = [f"{ROOT}/tests/toy_rewards.py:high_tokens"]
    config = keys(
        reward_funcs=toys[0],
        max_steps=16,
        max_completion_length=1,
        eval_fraction=0.02,
        learning_rate=0.01,
        gradient_accumulation_steps=16,
        num_generations=32,
    )
    command = [sys.executable, "-m", "examples.grpo_loop", *(f"--{key}={value}" for key, value in config.items())]
    env = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0"}
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    rewards = [float(line.split()[3].rstrip(",")) for line in lines if line.startswith("step")]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.3, rewards
    assert lines[-1].endswith("/sampler_weights/final")


def test_eight_clients_make_2000_calls_with_none_lost_or_repeated_and_flat_memory(server):
    """With a rate of 0 the weights stay, so a step's gradient counts the calls since the step before."""
    data, memory = [datum(0, 4, "weights")], []

    def work(number):
        rng, made, pending, expected = random.Random(number), Counter(), [], []
        with server.client() as client:
            run = client.create_lora_training_client(server.model, rank=2, seed=0, train_mlp=False).result()
            run.forward_backward(data, "cross_entropy")
            unit = run.optim_step(types.AdamParams(learning_rate=0)).result().metrics["grad_norm"]
            sampler, steps, added = client.create_sampling_client(base_model=server.model).result(), [], 0
            for call in range(250):
                kind = rng.choices(
                    ["backward", "step", "forward", "sample", "save", "snapshot"], [8, 3, 4, 4, 0.3, 0.3]
                )[0]
                made[kind] += 1
                if kind == "step":
                    steps.append(run.optim_step(types.AdamParams(learning_rate=0)))
                    expected.append(added * unit)
                    added = 0
                elif kind == "sample":
                    pending.append(sampler.sample(PROMPT, 2, types.SamplingParams(max_tokens=2)))
                elif kind == "save":
                    pending.append(run.save_state(f"call-{call}"))
                elif kind == "snapshot":
                    pending.append(run.save_weights_and_get_sampling_client())
                else:
                    pending.append((run.forward_backward if kind == "backward" else run.forward)(data, "cross_entropy"))
                    added += kind == "backward"
                if call % 25 == 24:
                    assert all(pending.pop().result(120) for _ in range(len(pending)))
                    memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            assert [future.result(120).metrics["grad_norm"] for future in steps] == pytest.approx(expected, rel=1e-4)
            assert len(server.rest().list_checkpoints(run.model_id).result().checkpoints) == made["save"]
        logged = read_lines(server.folder / "run/service" / run.model_id / "metrics.jsonl")
        assert [row["step"] for row in logged] == list(range(1, 2 + sum(map(bool, expected))))
        return made.total()

    with ThreadPoolExecutor(8) as clients:
        assert sum(clients.map(work, range(8))) == 2000
    print(f"Memory after a quarter of the calls, and after all: {memory[20]:.0f} and {memory[-1]:.0f} MB")
    assert math.isclose(memory[-1], memory[20], abs_tol=15)
    status = server.status()
    assert (status["runs"], status["results"] <= 64, status["samplers"] <= 16) == (0, True, True)

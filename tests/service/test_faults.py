"""Faults and safety."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import tinker
import torch
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto

from grpokit.cli.main import main
from grpokit.service.store import Store
from tests.processes import free_port
from tests.service.server import KEY, assert_equal, batch, datum, long_step, serving, step, wait_for

ADAM = types.AdamParams(learning_rate=0.01)


def send(server, run, turn):
    """The SDK's own bytes for a forward_backward."""
    call = types.ForwardBackwardRequest(types.ForwardBackwardInput(batch(0), "cross_entropy"), run.model_id, turn)
    return server.http.post(
        "/api/v1/forward_backward", content=forward_backward_request_to_proto(call).SerializeToString()
    )


def send_step(server, run, turn):
    body = {"model_id": run.model_id, "seq_id": turn, "adam_params": {"learning_rate": 0}}
    return server.http.post("/api/v1/optim_step", json=body)


def result(server, reply):
    return server.http.post("/api/v1/retrieve_future", json={"request_id": reply.json()["request_id"]})


def test_it_listens_on_loopback_with_a_key_that_it_prints_once_and_frees_what_is_idle(tiny_model, tmp_path):
    with serving(tiny_model, tmp_path, key="", idle_seconds=3) as server:
        listening = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
        (key,) = re.findall(r"tml-\S+", (tmp_path / "log").read_text())
        assert (set(listening), server.http.get("/status").status_code) == ({"127.0.0.1"}, 401)
        server.http.headers["x-api-key"] = key
        with tinker.ServiceClient(base_url=server.url, api_key=key) as client:
            run = client.create_lora_training_client(server.model, rank=2).result()
            step(run, 0)
            sampler = run.save_weights_and_get_sampling_client().result()
            wait_for(lambda: not any(server.status().values()))
            with pytest.raises(tinker.NotFoundError, match="That sampler is gone"):
                sampler.sample(types.ModelInput.from_ints([1]), 1, types.SamplingParams(max_tokens=1)).result()
            with pytest.raises(tinker.NotFoundError, match=r"no longer in memory.*weights/when_freed"):
                run.optim_step(ADAM).result()
            resumed = client.create_training_client_from_state_with_optimizer(
                f"tinker://{run.model_id}/weights/when_freed"
            ).result()
            assert step(resumed, 0)[1].metrics["step"] == 2


def test_every_route_but_health_needs_the_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    calls = [(method, re.sub(r"{\w+}", "x", path)) for path in paths for method in paths[path]]
    calls += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/health/../status")]
    for key in ("", KEY[:-1]):
        passed = [
            path
            for method, path in calls
            if server.http.request(method, path, headers={"x-api-key": key}).status_code != 401
        ]
        assert (passed, len(calls) > 30) == (["/health"], True)
    assert server.http.post("/api/v1/create_session", auth=("me", KEY), headers={"x-api-key": ""}).status_code == 401
    with pytest.raises(tinker.AuthenticationError, match="key is missing or wrong"):
        tinker.ServiceClient(base_url=server.url, api_key="tml-other").create_lora_training_client(
            server.model
        ).result()


def test_only_the_owners_model_loads_and_no_name_leaves_the_folder(server, client, run):
    with pytest.raises(tinker.NotFoundError, match="This server holds"):
        client.create_lora_training_client("gpt2").result()
    with pytest.raises(tinker.NotFoundError, match="This server holds"):
        client.create_sampling_client(base_model=str(server.folder)).result()
    before = set(server.folder.rglob("*"))
    for name in ("../../../out", "..", str(server.folder / "out"), "a/b", "", ".hidden", "a\0", "a\n", "x" * 300):
        for save in (run.save_state, run.save_weights_for_sampler):
            with pytest.raises(tinker.RequestFailedError, match="cannot be a name"):
                save(name).result()
        for path in (f"tinker://{name}/weights/a", f"tinker://{run.model_id}/weights/{name}", name):
            body = {"session_id": "s", "model_seq_id": 0, "path": path, "optimizer": False}
            assert server.http.post("/api/v1/load_weights", json=body).status_code == 400
        body = {"session_id": name, "model_seq_id": 0, "lora_config": {"rank": 1}}
        assert server.http.post("/api/v1/create_model", json=body).status_code == 400
    assert set(server.folder.rglob("*")) == before


def test_a_call_that_fails_changes_nothing_and_the_sdk_shows_why(server, client, run):
    twin = client.create_lora_training_client(server.model, rank=4, seed=0).result()
    for each in (run, twin):
        step(each, 0)
        each.forward_backward(batch(1), "cross_entropy")
    last = types.Datum(
        types.ModelInput.from_ints([383] * 30), {"target_tokens": [5] * 30, "weights": [-1.0] * 30}
    )  # in a later pass
    faults = {
        "KeyError: 'boom'": ([*batch(2), last], "fails_on_negative"),
        "not finite": ([datum(0, 9, "advantages", logprobs=torch.full((9,), -200.0))], "importance_sampling"),
        "Datum 3: weights does not fit": ([*batch(2), datum(0, weights=torch.ones(3))], "cross_entropy"),
        "shaped like target_tokens": ([datum(0, weights=torch.ones(9, 1))], "cross_entropy"),
        "holds NaN": ([datum(0, weights=torch.full((9,), torch.nan))], "cross_entropy"),
        "integers from 0 to 383": ([datum(0, target_tokens=torch.full((9,), 384))], "cross_entropy"),
        "301 tokens. Give it 1 to 300": ([datum(0, 301)], "cross_entropy"),
        "lacks logprobs": ([datum(0)], "ppo"),
        "Did you mean focal": (batch(2), "focall"),
        "gamma: Input should be greater": (batch(2), "focal", {"gamma": -1}),
        "no loss 'print": (batch(2), "print(1)"),
    }
    for message, arguments in faults.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            run.forward_backward(*arguments).result(30)
    for message, params in {
        "beta1": {"beta1": 1},
        "was not taken": {"learning_rate": 1e30, "weight_decay": 1e30},
    }.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            run.optim_step(types.AdamParams(**params)).result(30)
    run.save_state("once")
    with pytest.raises(tinker.RequestFailedError, match="exists"):
        run.save_state("once").result()
    for each in (run, twin, run):  # the last has no gradient to apply
        each.optim_step(ADAM).result()
    assert_equal(server.weights(run), server.weights(twin))


def test_calls_run_in_their_order_and_a_retried_one_once(server, run):
    send(server, run, 1)
    unit = result(server, send_step(server, run, 2)).json()["metrics"]["grad_norm"]
    last = send_step(server, run, 5)
    for turn in (4, 4, 1, 3, 4):
        send(server, run, turn)
    first, again = (result(server, reply).json()["metrics"] for reply in (last, send_step(server, run, 5)))
    assert first == again == {"grad_norm": pytest.approx(2 * unit), "step": 2}
    assert result(server, send_step(server, run, 7)).json()["metrics"]["step"] == 2  # 6 never comes
    assert "later calls of the run" in result(server, send(server, run, 6)).json()["error"]


def test_limits_refuse_and_health_answers_during_a_long_step(tiny_model, tmp_path):
    limits = {"max_runs": 2, "max_queue": 2, "max_body_mb": 0.01, "max_call_tokens": 100, "max_rank": 4}
    with serving(tiny_model, tmp_path, **limits) as server, server.client() as client:
        run, other = (client.create_lora_training_client(server.model, rank=2).result() for _ in "ab")
        sampler, prompt = (
            client.create_sampling_client(base_model=server.model).result(),
            types.ModelInput.from_ints([1]),
        )
        with long_step(server, run, tmp_path) as future:
            assert server.http.get("/health", headers={"x-api-key": ""}).json() == {"status": "ok"}
            refused = {
                "limit of 2 runs": lambda: client.create_lora_training_client(server.model, rank=2),
                "raise --max_rank": lambda: client.create_lora_training_client(server.model, rank=5),
                "limited to 100 tokens": lambda: run.forward([datum(0, 60)] * 2, "cross_entropy"),
                "limit of 10,485 bytes": lambda: run.forward([datum(0, 60)] * 99, "cross_entropy"),
                "100 tokens in all": lambda: sampler.sample(prompt, 20, types.SamplingParams(max_tokens=5)),
                "maximum context length is 2048 tokens": lambda: sampler.sample(
                    prompt, 1, types.SamplingParams(max_tokens=2048)
                ),
                "topk_prompt_logprobs": lambda: sampler.sample(
                    prompt, 1, types.SamplingParams(), topk_prompt_logprobs=2
                ),
            }
            for message, call in refused.items():
                with pytest.raises(tinker.TinkerError, match=message):
                    call().result(30)
            unstated = server.http.post("/v1/completions", content=iter([b" " * 6000] * 2))
            assert (unstated.status_code, server.http.post("/v1/completions", content=b"[" * 9000).status_code) == (
                413,
                400,
            )
            assert [send(server, other, turn).status_code for turn in (1, 2, 1)] == [200, 429, 200]
        assert future.result().metrics["loss:sum"] > 0
        assert step(run, 0)[1].metrics["step"] == 1


def test_after_sigkill_acknowledged_checkpoints_load_and_a_waiting_client_gets_an_error(tiny_model, tmp_path):
    port, saved = free_port(), {}

    def keep_saving(run):
        with suppress(tinker.TinkerError):
            for number in range(10_000):
                step(run, number)
                for name in (f"step-{number}", "latest"):
                    saved[run.save_state(name, overwrite=True).result().path] = number + 1

    with ThreadPoolExecutor(1) as thread:
        with serving(tiny_model, tmp_path, port=port) as server:
            client = server.client()
            busy, waiting = (client.create_lora_training_client(server.model, rank=2).result() for _ in "ab")
            saving = thread.submit(keep_saving, busy)
            wait_for(lambda: len(saved) > 3)
            future = waiting.forward_backward([datum(0)], "held", {"until": str(tmp_path / "never")})
            wait_for(lambda: server.status()["waiting"])
        assert server.process.exitcode == -signal.SIGKILL
        with serving(tiny_model, tmp_path, port=port) as server, client:
            with pytest.raises(tinker.TinkerError, match="restarted"):
                future.result(90)
            saving.result(90)
            for path, steps in saved.items():
                with server.client() as other:
                    resumed = other.create_training_client_from_state_with_optimizer(path).result()
                    assert resumed.optim_step(ADAM).result().metrics["step"] in (steps, steps + path.endswith("latest"))
            step(last := client.create_lora_training_client(server.model, rank=2).result(), 0)
            client.close("success").result()
            assert server.place(f"{last.model_id}/weights/when_freed").is_dir()


def test_a_crash_between_the_two_moves_of_an_overwrite_leaves_the_old_checkpoint(tmp_path):
    store, path = Store(tmp_path), "tinker://run/weights/a"
    store.add_run("run", {"base_model": "m"})
    store.save(path, lambda folder: (folder / "w").write_text("old"))
    store.place(path).rename(store.place(path).with_name(".replaced-a"))
    assert (Store(tmp_path).find(path, verify=True) / "w").read_text() == "old"
    (store.place(path) / "w").write_text("odd")
    with pytest.raises(ValueError, match="is damaged"):
        store.find(path, verify=True)


def test_a_checkpoint_is_deleted_once_its_time_is_up(tmp_path):
    store = Store(tmp_path)
    store.add_run("run", {"base_model": "m"})
    for name, seconds in (("short", 1e-6), ("long", 999), ("lasting", None)):
        store.save(f"tinker://run/weights/{name}", lambda folder: None, ttl_seconds=seconds)
    store.delete_expired()
    assert {each["checkpoint_id"] for each in store.checkpoints("run")} == {"weights/long", "weights/lasting"}


def test_the_command_explains_bad_input(server, refusal):
    command = ["serve", "--model_name", server.model, "--port", "0"]
    assert "--max_runs cannot be '0'" in refusal(main, [*command, "--max_runs", "0"])
    assert "--losses: nothing.py is not" in refusal(main, [*command, "--losses", "nothing.py"])
    assert "choose another --service_dir" in refusal(main, [*command, "--output_dir", str(server.folder / "run")])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --port" in refusal(main, [*command, "--port", str(taken.getsockname()[1])])

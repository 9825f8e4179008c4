"""The way that our engine decodes on a GPU, run on a CPU. tests/rollout/test_engines.py covers what it samples."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from grpokit.engines import cuda_graphs as graphs
from grpokit.engines import static_batch as static
from grpokit.engines.interface import Sampling
from grpokit.engines.native import NativeEngine
from tests.engines.test_engines import BATCHES, ENDS, UNEQUAL, stock_greedy, token_ids, with_adapter
from tests.tiny import make_model


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("grpokit.cpu.rollout_layers.swappable_layers", lambda model: [])  # the model's own layers


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3"])
def test_a_recorded_step_serves_every_later_token_while_rows_are_refilled(architecture, monkeypatch):
    """A trace stands in for the graph: it too replays the same operations on the same tensors, with no Python."""
    model, prompts, traces = with_adapter(make_model(architecture)), BATCHES["groups"] + UNEQUAL, []
    expected = [stock_greedy(model, prompt, 40) for prompt in prompts]
    monkeypatch.setattr(static, "captured", lambda step, device: traces.append(make_fx(lambda: step())()) or traces[-1])
    for name, value in {"MAX_ROWS": 3, "MIN_WIDTH": 16, "LOOK_EVERY": 4, "PREFILL_TOKENS": 20}.items():
        monkeypatch.setattr(static, name, value)
    assert token_ids(NativeEngine(model, static=True), prompts, Sampling(40, ENDS, 0.0)) == expected
    assert 1 < len(traces) <= 3  # for 16, 32 and 64 keys


def test_the_cache_is_freed_when_a_rollout_ends():
    gc.disable()
    try:
        token_ids(NativeEngine(make_model(), static=True), UNEQUAL, Sampling(4, ENDS, 0.0))
        assert not any(type(each) is static.StaticBatch and each._prompts == UNEQUAL for each in gc.get_objects())
    finally:
        gc.enable()


def test_between_looks_nothing_would_make_a_host_wait_for_a_gpu():
    waits = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            masks = function.__name__ == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
            if masks or function.__name__ in ("item", "tolist", "__bool__", "nonzero", "tensor", "new_tensor", "cpu"):
                waits[-1] += 1
            return function(*args, **kwargs or {})

    engine = NativeEngine(with_adapter(make_model()).bfloat16(), static=True)
    for tokens in (4, 16, 17):
        waits.append(0)
        with Watch():
            engine.generate(UNEQUAL * 2, Sampling(tokens, (), top_k=9, top_p=0.9, min_p=0.1, suppress_tokens=(5,)))
    assert waits[0] == waits[1] < waits[2]


def test_a_stop_string_ends_a_row_and_a_watcher_sees_it_grow():
    model, seen = make_model(), []
    whole = token_ids(NativeEngine(model), UNEQUAL[:1], Sampling(60, (), 0.0))[0]
    sampling = Sampling(60, (), 0.0, watch=seen.append, holds_stop=lambda ids: whole[20] in ids)
    assert token_ids(NativeEngine(model, static=True), UNEQUAL[:1], sampling) == [whole[: whole.index(whole[20]) + 1]]
    assert seen[-1] == whole[: len(seen[-1])]
    assert len(seen) <= 2


@pytest.mark.parametrize(("free_gb", "rows"), [(0.01, 1), (8, 45), (70, 398), (999, 512)])
def test_the_rows_follow_the_free_memory(free_gb, rows, monkeypatch):
    """A row of 8,192 tokens takes 101 MB of cache in Qwen2.5-0.5B, and its logits 5 MB."""
    shape = {"num_hidden_layers": 24, "hidden_size": 896, "num_attention_heads": 14, "vocab_size": 151_936}
    with torch.device("meta"):
        model = make_model("qwen2", **shape).bfloat16()
    monkeypatch.setattr(static, "free_memory", lambda device: free_gb * 1e9)
    assert static.rows_that_fit(model, 8192) == rows


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_is_captured_with_torchs_signatures_unless_it_waits_for_the_device(waits, monkeypatch, capsys):
    modes, graph = [0], mock.create_autospec(torch.cuda.graph)
    graph.return_value.__exit__.return_value = False
    stand_ins = {name: mock.MagicMock() for name in ("Stream", "CUDAGraph", "current_stream", "stream")}
    stand_ins["stream"].return_value.__exit__.return_value = False
    stand_ins |= {"graph": graph, "set_sync_debug_mode": modes.append, "get_sync_debug_mode": lambda: modes[-1]}

    def step():
        if waits and modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    with mock.patch.multiple(torch.cuda, **stand_ins):
        run = graphs.captured(step, SimpleNamespace(type="cuda"))
    assert run is (step if waits else stand_ins["CUDAGraph"].return_value.replay)
    assert (modes[-1], graph.called, "without a CUDA graph" in capsys.readouterr().err) == (0, not waits, waits)

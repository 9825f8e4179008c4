from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit.engines.interface import Sampling
from grpokit.engines.native import NativeEngine
from grpokit.engines.prefix_cache import PrefixCache
from grpokit.forward import packing, tree_attention
from tests.tiny import make_model

MODEL = make_model("gemma3")
SEQUENCES = st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=14), min_size=1, max_size=6)


def flash_attention(query, key, value, query_starts, key_starts, most_queries, most_keys, *, window_size, **options):
    """What torch's kernel computes, which runs only on a GPU. `make test-gpu` tests the kernel itself."""
    outputs = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        assert (q.shape[1] <= most_queries, k.shape[1] <= most_keys) == (True, True)
        age = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        visible = (age >= -window_size[1]) & ((age <= window_size[0]) | (window_size[0] < 0))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, **options).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture(scope="module", params=["blocks", "flash", "kernel"])
def attention(request):
    with (
        mock.patch.object(packing, "suits_flash_attention", return_value=request.param == "flash"),
        mock.patch.object(packing, "suits_cpu_attention", return_value=request.param == "kernel"),
        mock.patch.object(tree_attention, "varlen_attn", flash_attention),
    ):
        yield


@settings(max_examples=40)
@given(SEQUENCES, st.integers(1, 9))
@torch.no_grad()
def test_a_packed_row_holds_each_prefix_once_and_gives_the_same_logits(attention, sequences, block):
    packed = packing.PackedRow(sequences, MODEL.device)
    assert packed.input_ids.numel() == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    with mock.patch.dict(tree_attention.MIN_BLOCK, cpu=block):
        logits = packed.run(MODEL, use_cache=False).logits[0]
    for ids, slots in zip(sequences, packed.slots, strict=True):
        torch.testing.assert_close(logits[slots], MODEL(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


@settings(max_examples=25)
@given(SEQUENCES, SEQUENCES)
def test_a_prefill_that_reads_only_the_new_tokens_gives_the_same_logits(attention, earlier, later):
    engine, cached = NativeEngine(MODEL), Sampling(1, (), 0.0, prefix_cache=PrefixCache())
    engine.generate(earlier, cached)
    found, expected = (engine.generate(later, sampling) for sampling in (cached, Sampling(1, (), 0.0)))
    assert [done.logprobs[0] for done in found] == pytest.approx([done.logprobs[0] for done in expected], abs=1e-4)

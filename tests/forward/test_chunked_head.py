from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpokit.forward import chunked_head as head_module


@pytest.mark.parametrize(("softcap", "train_head"), [(None, False), (None, True), (3.0, False)])
def test_values_and_gradients_equal_the_whole_softmax(softcap, train_head, monkeypatch):
    monkeypatch.setattr(head_module, "CHUNK_LOGITS", 4 * 50)
    monkeypatch.setattr(head_module, "CPU_TILE_LOGITS", 6 * 7)
    monkeypatch.setattr(head_module, "HEAD_TOKENS", 6)
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(50, 8, requires_grad=train_head)
    bias, labels, mix = torch.randn(50), torch.randint(50, (11,)), torch.randn(2, 11)
    logits = 0.5 * (hidden @ weight.T + bias)
    policy = torch.distributions.Categorical(logits=(softcap * (logits / softcap).tanh() if softcap else logits) / 0.7)
    expected = torch.stack([policy.log_prob(labels), policy.entropy()])
    ours = torch.stack(
        head_module.ChunkedLogProbs.apply(hidden, weight, bias, labels, 0.7, 0, softcap, 0.5, ("entropy",))[:2]
    )
    torch.testing.assert_close(ours, expected)
    inputs = [hidden, weight] if train_head else [hidden]
    torch.testing.assert_close(*(torch.autograd.grad((values * mix).sum(), inputs) for values in (ours, expected)))


@pytest.mark.parametrize("train_head", [False, True])
def test_no_tensor_grows_with_tokens_times_vocabulary(train_head, monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(value.numel() for value in tree_leaves(result) if isinstance(value, torch.Tensor))
            return result

    monkeypatch.setattr(head_module, "CHUNK_LOGITS", 10 * 500)
    monkeypatch.setattr(head_module, "CPU_TILE_LOGITS", 10 * 500)
    hidden, weight = torch.randn(200, 8, requires_grad=True), torch.randn(500, 8, requires_grad=train_head)
    kept = []
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        chosen, entropy, *_ = head_module.ChunkedLogProbs.apply(
            hidden, weight, None, torch.arange(200), 1, 0, None, 1, ()
        )
    with Watch():
        (chosen + entropy).sum().backward()
    assert max(sizes) == 10 * 500
    assert 10 * 500 not in kept


@settings(max_examples=60)
@given(st.integers(0, 9), st.integers(1, 40), st.integers(1, 400), st.sampled_from([0.1, 1, 30]), st.integers(0, 99))
def test_the_frozen_head_gives_the_whole_softmax_with_any_tiles(tokens, vocabulary, tile, spread, seed):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(tokens, 4, requires_grad=True), spread * torch.randn(vocabulary, 4)
    labels = torch.randint(vocabulary, (tokens,))
    with patch.object(head_module, "CPU_TILE_LOGITS", tile):
        chosen, entropy, _, mean, is_top = head_module.ChunkedLogProbs.apply(
            hidden, weight, None, labels, 1, 0, None, 1, ("mean_logits", "is_top1")
        )
    logits = hidden.double() @ weight.double().T
    whole = logits.log_softmax(-1)
    expected = whole[range(tokens), labels]
    close = {"atol": 1e-5 * max(1, spread**2), "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(
        (chosen, entropy, mean), (expected, -(whole.exp() * whole).sum(-1), logits.mean(-1)), **close
    )
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), hidden) for values in (chosen, expected)), **close)
    assert is_top.tolist() == (logits.argmax(-1) == labels).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_frozen_head_sums_its_tiles_in_float32_under_autocast(dtype, monkeypatch):
    monkeypatch.setattr(head_module, "CPU_TILE_LOGITS", 5 * 4)
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 8, dtype=dtype, requires_grad=True), torch.randn(900, 8, dtype=dtype)
    with torch.autocast("cpu"):
        chosen = head_module.ChunkedLogProbs.apply(hidden, weight, None, torch.arange(5), 1, 0, None, 1, ())[0]
        expected = (hidden @ weight.T).float().log_softmax(-1).diagonal()
    torch.testing.assert_close(chosen, expected, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(values.sum(), hidden)[0] for values in (chosen, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()

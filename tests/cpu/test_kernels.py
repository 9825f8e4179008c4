import platform
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from grpokit.cpu import kernels
from grpokit.forward.packing import PackedRow
from grpokit.forward.tree_attention import BlockAttention, CpuAttention

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the kernels are built only on Linux")
NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []


@pytest.fixture(scope="module", params=["", *NARROWER])
def built(request, program, tmp_path_factory):
    """With this CPU's vectors, and with those of older ones."""
    program("gcc")
    return kernels.build(tmp_path_factory.mktemp("kernels"), (*kernels.FLAGS, *request.param.split()))


def laid_out(rows, columns, is_transposed):
    return torch.randn(columns, rows).T if is_transposed else torch.randn(rows, columns)


@settings(max_examples=60)
@given(
    rows=st.integers(0, 20) | st.just(131),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 100),
    rank=st.integers(0, 40),
    saved_as=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    is_transposed=st.booleans(),
)
def test_a_product_is_exact_whatever_the_shapes_and_the_checkpoints_type(
    built, rows, inputs, outputs, rank, saved_as, is_transposed
):
    torch.manual_seed(0)
    shapes = (outputs, inputs), (outputs, rank), (rank, inputs), (rows, inputs), (rows, outputs)
    weight, up, down, x, total = (laid_out(*shape, is_transposed) for shape in shapes)
    weight = weight.to(saved_as).float()
    expected = total + x.double() @ (weight.double() + 0.1 * up.double() @ down.double()).T
    output, low_rank = built.linear(x, built.pack(weight, up, down), 0.1, total)
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=5e-5)
    torch.testing.assert_close(low_rank[:, :rank], 0.1 * x @ down.T, rtol=0, atol=1e-5)


@settings(max_examples=40)
@given(st.integers(1, 20) | st.just(131), st.integers(1, 40), st.integers(1, 100), st.booleans())
def test_a_bfloat16_matrix_rounds_the_input_of_its_own_product_and_not_the_adapters(
    built, rows, pairs, outputs, is_transposed
):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 2 * pairs), laid_out(outputs, 2 * pairs, is_transposed).bfloat16()
    down, up = torch.randn(4, 2 * pairs), torch.randn(outputs, 4)
    rounded = x.bfloat16() if built.has_bfloat16 else x
    expected = rounded.double() @ weight.double().T + x.double() @ (up.double() @ down.double()).T
    torch.testing.assert_close(built.linear(x, built.pack(weight, up, down))[0], expected.float(), rtol=0, atol=1e-4)


def test_only_weights_that_lose_nothing_are_halved(built):
    weight, no_adapter = torch.randn(64, 64).bfloat16().float(), (torch.empty(64, 0), torch.empty(0, 64))
    assert built.pack(weight, *no_adapter).paired
    weight[-1, -1] *= 1 + 2**-20
    assert not built.pack(weight, *no_adapter).paired


@settings(max_examples=40)
@given(rows=st.integers(1, 130), depth=st.integers(0, 150), columns=st.integers(1, 130))
def test_a_transposed_product_equals_torchs(built, rows, depth, columns):
    torch.manual_seed(0)
    a, b = torch.randn(depth, rows), torch.randn(depth, columns)
    torch.testing.assert_close(built.transposed_product(a, b), a.T @ b, rtol=0, atol=1e-4)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("shape", [(3, 7), (300, 128)])
def test_the_gate_and_its_gradients_equal_torchs_on_what_it_keeps(built, shape, halves):
    torch.manual_seed(0)
    gate, up, grad = torch.randn(3, *shape)
    gate[0, :2] = torch.tensor([-200.0, 200.0])
    output, *kept = built.gate(gate, up, halves)
    torch.testing.assert_close(output, silu(gate) * up)
    gate, up = ((x.bfloat16().float() if halves else x.clone()).requires_grad_() for x in (gate, up))
    again = silu(gate) * up
    expected = *torch.autograd.grad(again, (gate, up), grad), again
    torch.testing.assert_close(built.gate_backward(*kept, grad), expected)


@pytest.mark.parametrize("dim", [6, 64, 80])
def test_a_rotation_equals_that_of_transformers_and_can_be_undone(built, dim):
    torch.manual_seed(0)
    heads, angles = torch.randn(2, 9, 5, dim), torch.randn(2, 9, dim // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    expected, _ = apply_rotary_pos_emb(heads, heads, cos, sin, unsqueeze_dim=2)
    torch.testing.assert_close(built.rotate(heads, cos, sin), expected)
    torch.testing.assert_close(built.rotate(expected, cos, sin, -1), heads)
    expected[:, :, 3:] = heads[:, :, 3:]
    built.rotate(heads, cos, sin, in_place=3)
    torch.testing.assert_close(heads, expected)


@settings(max_examples=60)
@given(shared=st.integers(0, 150), own=st.integers(1, 40), dim=st.sampled_from([6, 64, 80]), scale=st.floats(0.01, 3))
def test_attention_equals_torchs(built, shared, own, dim, scale):
    torch.manual_seed(0)
    token, sources = torch.randn(3, 10, 1, dim).split([6, 2, 2], 1), torch.tensor([1, 0, 1, 1, 0, 0])
    (shared_keys, shared_values), (own_keys, own_values) = torch.randn(2, 2, shared, dim), torch.randn(2, 8, 50, dim)
    mask = torch.zeros(6, 1, shared + own).masked_fill(torch.rand(6, 1, shared + own) < 0.3, -torch.inf)
    mask[..., -1] = 0
    keys = torch.cat([shared_keys[sources], own_keys[:6, : own - 1], token[1].flatten(0, 1)], 1)
    values = torch.cat([shared_values[sources], own_values[:6, : own - 1], token[2].flatten(0, 1)], 1)
    expected = (scale * token[0].reshape(6, 3, dim).double() @ keys.double().mT + mask).softmax(-1) @ values.double()
    shared_part = scale * shared_keys.mT, shared_values, mask[..., :shared]
    output = built.attend(token, shared_part, (own_keys, own_values, mask[..., shared:]), sources, scale)
    torch.testing.assert_close(output.view(6, 3, dim), expected.float(), rtol=0, atol=1e-4)
    assert torch.equal(own_keys[:6, :own], keys[:, shared:])


@settings(max_examples=50)
@given(
    sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=5),
    stretch=st.sampled_from([1, 23]),
    heads=st.sampled_from([(1, 1), (9, 3), (14, 2)]),
    dim=st.sampled_from([6, 64, 80]),
    window=st.none() | st.integers(1, 30),
    cached=st.integers(0, 30),
    threads=st.integers(1, 3),
)
def test_attention_in_a_tree_and_its_gradients_equal_masked_attentions(
    built, sequences, stretch, heads, dim, window, cached, threads
):
    torch.manual_seed(0)
    row = PackedRow([[token for token in ids for _ in range(stretch)] for ids in sequences], torch.device("cpu"))
    tokens = row.input_ids[0]
    queries = row.fresh[min(cached, len(tokens) - 1) :]
    shapes = (heads[0], len(queries)), (heads[1], len(tokens)), (heads[1], len(tokens))
    inputs = [torch.randn(1, *shape, dim, requires_grad=True) for shape in shapes]
    grad, found = torch.randn(1, len(queries), heads[0], dim), []
    with mock.patch.object(torch, "get_num_threads", return_value=threads):
        for attend in (
            CpuAttention(built, row.position_ids[0], queries),
            BlockAttention(row._branches, queries, tokens, None),
        ):
            output = attend(*inputs, 0.2, window)
            found.append((output, *torch.autograd.grad(output, inputs, grad)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_with_no_compiler_the_run_says_so(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert kernels.load_kernels.__wrapped__() is None
    assert "The run takes a slower path" in capsys.readouterr().err


def test_a_damaged_or_unwritable_cache_costs_only_a_build(program, monkeypatch, tmp_path):
    program("gcc")
    quick = (*kernels.FLAGS, "-O0")
    kernels.build(tmp_path / "sound", quick)
    (name,) = (file.name for file in (tmp_path / "sound").iterdir())
    (tmp_path / name).touch()
    kernels.build(tmp_path, quick)
    assert (tmp_path / name).stat().st_size > 0

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
    assert kernels.load_kernels.__wrapped__()


def test_no_kernel_reads_a_tensor_of_another_type_or_size(built):
    attend, heads = CpuAttention(built, torch.arange(5), torch.arange(5)), torch.randn(1, 2, 5, 8).bfloat16()
    assert torch.equal(attend(*[heads] * 3, 1, None), attend(*[heads.float()] * 3, 1, None).bfloat16())
    with pytest.raises(ValueError, match="5 tokens was given 4"):
        attend(*[heads[:, :, :4]] * 3, 1, None)
    with pytest.raises(TypeError, match="bfloat16"):
        built.norm(heads, torch.ones(8), 0.1)

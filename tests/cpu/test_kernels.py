import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit.cpu import kernels

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the kernels are built only on Linux")
NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []


@pytest.fixture(scope="module", params=["", *NARROWER])
def built(request, program, tmp_path_factory):
    """With this CPU's vectors, and with those of older ones."""
    program("gcc")
    return kernels.build(tmp_path_factory.mktemp("kernels"), (*kernels.FLAGS, *request.param.split()))


@settings(max_examples=60)
@given(
    rows=st.integers(1, 20) | st.just(131),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 100),
    rank=st.integers(0, 40),
    saved_as=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_a_product_is_exact_whatever_the_shapes_and_the_checkpoints_type(built, rows, inputs, outputs, rank, saved_as):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs).to(saved_as).float()
    x, down, up = torch.randn(inputs, rows).T, torch.randn(rank, inputs), torch.randn(outputs, rank) / 10
    expected = x.double() @ (weight.double() + up.double() @ down.double()).T
    output = built.linear(x, built.pack(weight), down, built.pack(up))[:, :outputs]
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=5e-5)


@settings(max_examples=40)
@given(rows=st.integers(1, 20) | st.just(131), pairs=st.integers(1, 40), outputs=st.integers(1, 100))
def test_a_bfloat16_matrix_rounds_the_input_of_its_own_product_and_not_the_adapters(built, rows, pairs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 2 * pairs), torch.randn(outputs, 2 * pairs).bfloat16()
    down, up = torch.randn(4, 2 * pairs), torch.randn(outputs, 4)
    rounded = x.bfloat16() if built.has_bfloat16 else x
    expected = rounded.double() @ weight.double().T + x.double() @ (up.double() @ down.double()).T
    output = built.linear(x, built.pack(weight), down, built.pack(up))[:, :outputs]
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=1e-4)


def test_only_weights_that_lose_nothing_are_halved(built):
    weight = torch.randn(64, 64).bfloat16().float()
    assert built.pack(weight).paired
    weight[-1, -1] *= 1 + 2**-20
    assert not built.pack(weight).paired


@settings(max_examples=60)
@given(shared=st.integers(0, 150), own=st.integers(1, 40), dim=st.sampled_from([6, 64, 80]), scale=st.floats(0.01, 3))
def test_attention_equals_torchs(built, shared, own, dim, scale):
    torch.manual_seed(0)
    queries, sources = torch.randn(5, 3, dim), torch.tensor([1, 0, 1, 1, 0])
    (shared_keys, shared_values), (own_keys, own_values) = torch.randn(2, 2, shared, dim), torch.randn(2, 6, 50, dim)
    mask = torch.zeros(5, 1, shared + own).masked_fill(torch.rand(5, 1, shared + own) < 0.3, -torch.inf)
    mask[..., -1] = 0
    keys = torch.cat([shared_keys[sources], own_keys[:5, :own]], 1)
    values = torch.cat([shared_values[sources], own_values[:5, :own]], 1)
    expected = (scale * queries.double() @ keys.double().mT + mask).softmax(-1) @ values.double()
    shared_part = scale * shared_keys.mT, shared_values, mask[..., :shared]
    output = built.attend(queries, shared_part, (own_keys, own_values, mask[..., shared:]), sources, scale)
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=1e-4)


def test_with_no_compiler_the_run_says_so(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert kernels.load_kernels.__wrapped__() is None
    assert "Rollouts take a slower path" in capsys.readouterr().err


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

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit.models import packing
from tests.tiny import make_model

MODEL = make_model("gemma3")
SEQUENCES = st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=14), min_size=1, max_size=6)


@settings(max_examples=40)
@given(SEQUENCES, st.integers(1, 9))
@torch.no_grad()
def test_a_packed_row_holds_each_prefix_once_and_gives_the_same_logits(sequences, block):
    usual, packing.MIN_BLOCK = packing.MIN_BLOCK, block
    packed = packing.PackedRow(sequences, MODEL.device)
    packing.MIN_BLOCK = usual
    assert packed.input_ids.numel() == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    with packing.layout_attention(MODEL):
        logits = MODEL(
            packed.input_ids, position_ids=packed.position_ids, use_cache=False, grpokit_layout=packed
        ).logits[0]
    for ids, slots in zip(sequences, packed.slots, strict=True):
        torch.testing.assert_close(logits[slots], MODEL(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)

from hypothesis import given
from hypothesis import strategies as st

from grpokit.forward.micro_batches import plan_micro_batches

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple)


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=20), st.integers(24, 60))
def test_every_row_is_in_one_pass_and_no_pass_is_over_the_budget(pairs, budget):
    prompts, completions = zip(*pairs, strict=True)
    passes = plan_micro_batches(prompts, completions, list(range(len(pairs))), budget)
    assert sorted(row for rows in passes for row in rows) == list(range(len(pairs)))
    for rows in passes:
        sequences = [prompts[row] + completions[row] for row in rows]
        assert len({sequence[: end + 1] for sequence in sequences for end in range(len(sequence))}) <= budget


def test_a_pass_stretches_to_twice_a_long_prompt():
    completions = [(row,) * 25 for row in range(8)]
    assert plan_micro_batches([(9,) * 100] * 8, completions, list(range(8)), 50) == [[0, 1, 2, 3], [4, 5, 6, 7]]

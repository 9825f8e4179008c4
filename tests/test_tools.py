from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tools.arithmetic import calculator
from tools.guessing import GuessingGame


@given(st.integers(), st.integers(), st.integers(min_value=1))
def test_the_calculator_is_exact(a, b, c):
    assert calculator(f"({a} - {b}) * {c}") == str((a - b) * c)
    assert float(calculator(f"{a} / {c} + 0.5")) == pytest.approx(float(Fraction(a, c) + Fraction(1, 2)))


@pytest.mark.parametrize(
    "text", ["9**9**9", "__import__('os')", "'a' * 9", "1" * 600, "(1, 2)", "2 ** 2000 * 9 ** 1e9"]
)
def test_the_calculator_refuses_the_rest(text):
    with pytest.raises(ValueError, match=r"large|only numbers|characters"):
        calculator(text)


def test_the_game_takes_one_guess_a_turn_and_pays_for_a_quick_win():
    game = GuessingGame()
    game.reset(secret=4)
    assert [game.respond(text) for text in ("3 4 5", "2", "Is it 5?")] == [
        "Reply with one number.",
        "Higher.",
        "Lower.",
    ]
    assert (game.get_reward(), game.respond("4"), game.get_reward()) == (0, None, 0.9**3)

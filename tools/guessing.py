"""A small game. configs/grpo_guessing_cpu.yaml trains on it."""

import re
from typing import Any


class GuessingGame:
    """The model guesses a row's `secret`, and is told after each guess whether that is higher or lower."""

    def reset(self, secret: int, **row: Any) -> str:
        self._secret, self._guesses, self._is_won = int(secret), 0, False
        return " Reply with one number."

    def respond(self, text: str) -> str | None:
        self._guesses += 1
        numbers = re.findall(r"\d+", text)
        if len(numbers) != 1 or len(numbers[0]) > 9:
            return "Reply with one number."
        self._is_won = int(numbers[0]) == self._secret
        return None if self._is_won else "Higher." if int(numbers[0]) < self._secret else "Lower."

    def get_reward(self) -> float:
        """A win at the first guess earns 1, and each further guess costs a tenth of what is left."""
        return self._is_won * 0.9 ** (self._guesses - 1)

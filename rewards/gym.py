"""Pay for the problems that `gym:NAME` draws from reasoning-gym."""

from typing import Any

from grpokit import AnswerFormat, completion_text, gym_solved


def gym_reward_func(completions: list[Any], gym: list[str | None], answer_tag: str = "answer") -> list[float | None]:
    """1.0 where the completion's one answer earns the task's full score. None for rows from elsewhere."""

    def score(text: str, problem: str) -> float:
        answers = set(AnswerFormat(answer_tag=answer_tag).answers(text) or [text.strip()])
        return float(len(answers) == 1 and gym_solved(answers.pop(), problem))

    pairs = zip(map(completion_text, completions), gym, strict=True)
    return [score(text, problem) if problem else None for text, problem in pairs]

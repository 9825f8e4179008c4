"""Build the messages that the model is asked with."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from grpokit.answers.format import BOXED, AnswerFormat
from grpokit.config.key_groups import DataKeys, PromptKeys
from grpokit.config.named_code import is_needed

Message = dict[str, Any]
Messages = list[Message]
_ASKED_BOX = re.compile(r"\\boxed(?:\{+(?:[ .]*|[<\[]?[A-Za-z_ ]{5,}[>\]]?)\}|(?! ?[{\d\\]))")


def as_turns(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def preamble(config: PromptKeys) -> Messages:
    """Return the system prompt and the worked examples, which come before every question."""
    messages = [{"role": "system", "content": config.system_text}] if config.system_text else []
    for example in config.examples:
        reply = config.answer_format.write(example.reasoning.strip(), example.answer.strip())
        messages += [{"role": "user", "content": example.question.strip()}, {"role": "assistant", "content": reply}]
    return messages


def with_preamble(before: Messages, conversation: Messages) -> Messages:
    """Put the preamble first. A conversation's own system prompt is kept, ahead of ours."""
    if conversation[0]["role"] != "system":
        return before + conversation
    own, *rest = conversation
    if before and before[0]["role"] == "system":
        own = own | {"content": f"{own['content']}\n\n{before[0]['content']}"}
        before = before[1:]
    return [own, *before, *rest]


def mentions(prompt: str | Messages, *phrases: str) -> bool:
    """Say whether the prompt shows the model every one of these phrases."""
    texts = [prompt] if isinstance(prompt, str) else [str(turn["content"]) for turn in prompt]
    return all(any(phrase in text for text in texts) for phrase in phrases)


def tells_format(prompt: str | Messages, layout: AnswerFormat) -> bool:
    return mentions(prompt, layout.tags[0], layout.answer_mark)


def asks_for_box(prompt: str | Messages) -> bool:
    """Say whether a prompt asks for the answer in \\boxed{}. A box with maths in it is part of a problem."""
    return any(_ASKED_BOX.search(str(turn["content"])) for turn in as_turns(prompt) if turn["role"] != "assistant")


def prompt_builders(config: DataKeys) -> tuple[Callable[[Messages], Messages], Callable[[Messages], Messages]]:
    """Return two functions that complete a prompt: one for a row's question, and one for a row's own messages.

    They add the user's system prompt and examples. The default instruction is not added where it would contradict
    the row. A list of messages gets it only if a reward looks for the format, and the messages do not describe it.
    """
    before = preamble(config)
    layout = config.answer_format
    is_default = config.system_text == layout.instruction and not config.examples
    adds_nothing = config.keep_prompts or not before or (is_default and not is_needed(config, "format"))

    def plain(prompt: Messages) -> Messages:
        is_contrary = is_default and layout.answer_tag != BOXED and asks_for_box(prompt)
        return prompt if is_contrary else with_preamble(before, prompt)

    def ready(prompt: Messages) -> Messages:
        if is_default:
            is_instructed = tells_format(prompt, layout)
        else:
            is_instructed = mentions(prompt, *(turn["content"] for turn in before))
        return prompt if adds_nothing or is_instructed else plain(prompt)

    return plain, ready


def shared_turns(prompts: list[Any]) -> Messages | None:
    """Return the turns that come before every question, or None where the prompts are plain text."""
    if any(isinstance(prompt, str) for prompt in prompts):
        return None
    plain = ([{"role": turn["role"], "content": turn["content"]} for turn in prompt[:-1]] for prompt in prompts)
    same = takewhile(lambda turns: all(turn == turns[0] for turn in turns), zip(*plain, strict=False))
    shared = [turns[0] for turns in same]
    return shared[:-1] if shared and shared[-1]["role"] == "user" else shared

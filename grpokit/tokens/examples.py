"""Turn rows into examples: token ids, with labels that mark what is learnt."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Required, TypedDict

from tokenizers.decoders import DecodeStream

from grpokit.data.problems import Problem
from grpokit.data.prompts import Messages
from grpokit.data.turns import images_of
from grpokit.errors import InputError
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.token_ids import IGNORED, common_length, is_image
from grpokit.types import Tokenizer

# The columns of an example that the library fills in.
SAMPLER = "sampler_logprobs"
OLD = "old_logprobs"
REFERENCE = "reference_logprobs"


class Example(TypedDict, total=False):
    """A sequence to learn from. It is a plain dict, so that a checkpoint can hold it."""

    input_ids: Required[list[int]]
    labels: Required[list[int]]  # IGNORED for a token that is seen, and not learnt
    prompt_length: Required[int]
    columns: dict[str, list[float]]  # each has a value for every token that is learnt
    numbers: dict[str, float]  # values for the sequence as a whole, such as its advantage
    images: list[str]  # the references of the images that its tokens stand for
    row: int  # its index in the list that it came from
    pair: list["Example"]  # for DPO: the chosen side, and the rejected one


def example_of(prompt_ids: list[int], completion_ids: list[int], labels: list[int] | None = None) -> Example:
    """Return an example that learns the completion, or those of its tokens that `labels` does not ignore."""
    labels = [IGNORED] * len(prompt_ids) + (completion_ids if labels is None else labels)
    return {"input_ids": prompt_ids + completion_ids, "labels": labels, "prompt_length": len(prompt_ids)}


def with_columns(example: Example, columns: dict[str, list[float]]) -> Example:
    return example | {"columns": example.get("columns", {}) | columns}


def with_images(example: Example, images: Sequence[str]) -> Example:
    return example | {"images": list(images)} if images else example


def learnt_tokens(example: Example) -> int:
    return sum(label != IGNORED for label in example["labels"][1:])


def reply_example(codec: PromptCodec, prompt: Messages, reply: dict[str, object]) -> Example:
    """Return the example of one reply. It starts where the conversation's tokens part from the prompt's."""
    (prompt_ids,) = codec.encode([prompt])
    (ids,) = codec.encode([[*prompt, reply]], whole=True)
    start = common_length([prompt_ids, ids])
    return with_images(example_of(ids[:start], ids[start:]), images_of(prompt))


def conversation_examples(codec: PromptCodec, row: Problem, replies_only: bool = True) -> list[Example]:
    """Return one example, or more where the template rewrites earlier turns, as by dropping their reasoning."""
    turns = [*row["prompt"], *row["completion"]]
    examples: list[Example] = []
    for index in range(max(1, row.get("context") or 0), len(turns)):
        if turns[index]["role"] == "assistant" and turns[index].get("weight") != 0:
            example = reply_example(codec, turns[:index], turns[index])
            if examples:
                earlier = examples[-1]["input_ids"]
                if example["input_ids"][: len(earlier)] == earlier:  # this one extends the last, and replaces it
                    example["labels"][: len(earlier)] = examples.pop()["labels"]
            examples.append(example)
    if replies_only:
        return examples
    last = examples[-1]
    return [last | {"labels": [IGNORED if is_image(token) else token for token in last["input_ids"]]}]


def side_example(codec: PromptCodec, prompt: Messages, side: Messages) -> Example:
    """Return one side of a pair as one example, which learns each of its replies and none of the answers to them."""
    row = {"prompt": [*prompt, *side[:-1]], "completion": side[-1:], "context": len(prompt)}
    *earlier, whole = conversation_examples(codec, row)
    ids = whole["input_ids"]
    # The template wrote each of these replies differently while it was the last turn, but with the same end token.
    for example in earlier:
        start = min(example["prompt_length"], common_length([example["input_ids"], ids]))
        with suppress(ValueError):
            end = ids.index(example["input_ids"][-1], start) + 1
            whole["labels"][start:end] = ids[start:end]
    first = next(index for index, label in enumerate(whole["labels"]) if label != IGNORED)
    return with_images(example_of(ids[:first], ids[first:], whole["labels"][first:]), whole.get("images", ()))


def text_examples(codec: PromptCodec, text: str, limit: int) -> list[Example]:
    """Return a document between its start and end tokens, in pieces that learn each token once."""
    end = [codec.tokenizer.eos_token_id]
    ids = (codec.start_tokens or end) + codec.tokenizer(text, add_special_tokens=False)["input_ids"] + end
    return [example_of([ids[start]], ids[start + 1 : start + limit]) for start in range(0, len(ids) - 1, limit - 1)]


def token_weights(tokenizer: Tokenizer, ids: list[int], weigh: Callable[[str], list[float]]) -> list[float]:
    """Turn each character's weight into each token's. A token that is part of a character has that one's."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("token_weights needs a fast tokenizer, and this model has none. Remove token_weights.")
    stream = DecodeStream(skip_special_tokens=False)
    pieces = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]
    by_character = weigh("".join(pieces))
    weights = []
    start = 0
    for piece in pieces:
        weights.append(max(by_character[start : start + max(1, len(piece))], default=1.0))
        start += len(piece)
    return weights

"""Turn an agent's calls into one rollout. A call that continues an earlier one is appended to its tokens."""

import json
from dataclasses import dataclass, replace

from grpokit.answers.format import AnswerFormat
from grpokit.api.tokenised_request import Reply
from grpokit.data.images import image_hashes
from grpokit.data.prompts import Message, Messages
from grpokit.data.turns import images_of
from grpokit.engines.interface import Sampling
from grpokit.rollout.groups import Prompt, Rollout, Sequence, Turn
from grpokit.secrets import map_texts, without_credentials
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.tool_call_parser import ToolCallParser


def _gist(turn: Message) -> str:
    """Return what a turn says, whatever a client did to its spacing, its thinking and the JSON of its calls."""
    text = AnswerFormat().after_thinking(turn["content"]) if turn["role"] == "assistant" else turn["content"]
    calls = [[call["function"]["name"], call["function"].get("arguments")] for call in turn.get("tool_calls", ())]
    return json.dumps([turn["role"], text.strip(), calls, image_hashes([turn])], sort_keys=True)


@dataclass(frozen=True)
class Exchange:
    """An answered call: the conversation with its reply, and where in the rollout that reply lies."""

    gists: list[str]
    tools: list[Message]
    sequence: Sequence
    turns: int  # of the sequence, up to the reply

    @property
    def is_last(self) -> bool:
        return self.turns == len(self.sequence.turns)

    @property
    def token_ids(self) -> list[int]:
        return (
            self.sequence.prompt.token_ids + replace(self.sequence, turns=self.sequence.turns[: self.turns]).token_ids
        )


class Transcript:
    def __init__(self, sampling: Sampling) -> None:
        self._end_tokens, self._max_tokens = sampling.end_tokens, sampling.max_tokens
        self._exchanges: list[Exchange] = []
        self._sequences: list[Sequence] = []
        self._prompt: Messages = []
        self._messages: Messages = []
        self._last: Reply | None = None

    def continued(self, turns: Messages, codec: PromptCodec) -> tuple[Exchange, list[int]] | None:
        """Return the exchange that these turns only answer, if there is one, and the tokens to sample from."""
        gists = list(map(_gist, turns))
        for earlier in sorted(self._exchanges, key=lambda each: not each.is_last):
            answers = turns[len(earlier.gists) :]
            is_answer = answers and all(turn["role"] in ("user", "tool") for turn in answers)
            if is_answer and gists[: len(earlier.gists)] == earlier.gists and earlier.tools == codec.tools:
                before = earlier.token_ids
                return earlier, before + ToolCallParser(codec, self._end_tokens).after(before, answers)
        return None

    def add(
        self, turns: Messages, tools: list[Message], earlier: Exchange | None, prompt: list[int], reply: Reply
    ) -> None:
        """Add a sampled reply. A second answer to an exchange starts a sequence, so no token is learnt twice."""
        if earlier and earlier.is_last:
            sequence = earlier.sequence
            sequence.turns.append(
                Turn(
                    prompt[len(earlier.token_ids) :],
                    sampled=False,
                    images=tuple(images_of(turns[len(earlier.gists) :])),
                )
            )
        else:
            self._sequences.append(sequence := Sequence(Prompt(prompt, tuple(images_of(turns)))))
        sequence.turns.append(Turn(reply.completion.token_ids, reply.completion.logprobs))
        self._exchanges.append(
            Exchange(list(map(_gist, [*turns, reply.message])), tools, sequence, len(sequence.turns))
        )
        if self._last:
            self._messages += turns[len(earlier.gists) if earlier else 0 :]
        else:
            self._prompt = [turns[0] | {"tools": json.dumps(tools, ensure_ascii=False)}, *turns[1:]] if tools else turns
        self._messages.append(reply.message)
        self._last = reply

    def rollout(self, unasked: Messages) -> Rollout:
        """Return the rollout. One with no call has the prompt `unasked`, and a sequence that teaches nothing."""
        prompt, messages = map_texts(
            [self._prompt or unasked, self._messages], lambda _, text: without_credentials(text)
        )
        is_long = self._last and len(self._last.completion.token_ids) >= self._max_tokens  # not the call's own limit
        return Rollout(
            self._sequences or [Sequence(Prompt([0]), [Turn([0], sampled=False)])],
            without_credentials(self._last.message["content"]) if self._last else "",
            cut_off=bool(is_long and self._last and self._last.finish_reason == "length"),
            prompt=prompt,
            messages=messages,
        )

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
    """Return a key for comparing turns, which ignores outer spaces, thinking and the spelling of a call's JSON."""
    text = AnswerFormat().after_thinking(turn["content"]) if turn["role"] == "assistant" else turn["content"]
    calls = [[call["function"]["name"], call["function"].get("arguments")] for call in turn.get("tool_calls", ())]
    return json.dumps([turn["role"], text.strip(), calls, image_hashes([turn])], sort_keys=True)


@dataclass(frozen=True)
class Exchange:
    """An answered call: the conversation with its reply, and where in the rollout that reply lies."""

    gists: list[str]
    tools: list[Message]
    sequence: Sequence
    turns: int  # how many turns the sequence has, up to and including the reply

    @property
    def is_last(self) -> bool:
        return self.turns == len(self.sequence.turns)

    @property
    def token_ids(self) -> list[int]:
        up_to_reply = replace(self.sequence, turns=self.sequence.turns[: self.turns])
        return self.sequence.prompt.token_ids + up_to_reply.token_ids


class Transcript:
    """The record of one episode's calls and replies, from which its rollout is built."""

    def __init__(self, sampling: Sampling) -> None:
        self._end_tokens = sampling.end_tokens
        self._max_tokens = sampling.max_tokens
        self._exchanges: list[Exchange] = []
        self._sequences: list[Sequence] = []
        self._prompt: Messages = []
        self._messages: Messages = []
        self._last: Reply | None = None

    def continued(self, turns: Messages, codec: PromptCodec) -> tuple[Exchange, list[int]] | None:
        """Find an exchange to which these turns add only user or tool turns. Return it and the tokens to sample from.

        An exchange that ends its sequence is preferred.
        """
        gists = list(map(_gist, turns))
        for earlier in sorted(self._exchanges, key=lambda exchange: not exchange.is_last):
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
            inserted = prompt[len(earlier.token_ids) :]
            images = tuple(images_of(turns[len(earlier.gists) :]))
            sequence.turns.append(Turn(inserted, sampled=False, images=images))
        else:
            sequence = Sequence(Prompt(prompt, tuple(images_of(turns))))
            self._sequences.append(sequence)
        sequence.turns.append(Turn(reply.completion.token_ids, reply.completion.logprobs))
        gists = list(map(_gist, [*turns, reply.message]))
        self._exchanges.append(Exchange(gists, tools, sequence, len(sequence.turns)))
        if self._last:
            known = len(earlier.gists) if earlier else 0
            self._messages += turns[known:]
        elif tools:
            self._prompt = [turns[0] | {"tools": json.dumps(tools, ensure_ascii=False)}, *turns[1:]]
        else:
            self._prompt = turns
        self._messages.append(reply.message)
        self._last = reply

    def rollout(self, default_prompt: Messages) -> Rollout:
        """Return the rollout. With no call, it has `default_prompt`, and a sequence with no sampled token."""
        prompt, messages = map_texts(
            [self._prompt or default_prompt, self._messages], lambda _, text: without_credentials(text)
        )
        last = self._last
        # Only the run's limit on tokens counts as cutting off, and not a lower one that the call set.
        cut_off = (
            last is not None and len(last.completion.token_ids) >= self._max_tokens and last.finish_reason == "length"
        )
        return Rollout(
            self._sequences or [Sequence(Prompt([0]), [Turn([0], sampled=False)])],
            without_credentials(last.message["content"]) if last else "",
            cut_off=cut_off,
            prompt=prompt,
            messages=messages,
        )

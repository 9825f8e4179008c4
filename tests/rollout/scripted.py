"""An engine that says what a test tells it to, and the tools and environments that the tests offer."""

import random
import sqlite3

from conf_train import load_config
from grpokit.engines.interface import Completion
from grpokit.models.backends import load_model
from grpokit.models.libraries import set_up
from grpokit.rollout.sampler import make_sampler


class Dialogue:
    """It answers every reply, and ends an episode at random."""

    def reset(self, question, **row):
        self.replies, self.length = [], random.randint(1, 3)
        return " Go on."

    def respond(self, text):
        self.replies.append(text)
        return f"That is reply {len(self.replies)}." if len(self.replies) < self.length else None

    def get_reward(self):
        return sum(map(ord, "".join(self.replies))) % 7 / 7


class Endless:
    def reset(self):
        pass

    def respond(self, text):
        return f"You wrote {len(text)} characters."


class Counter:
    """In TRL's convention. Its connection works only in the thread that made it."""

    def reset(self, **row):
        self.database = sqlite3.connect(":memory:")
        self.count = 0

    def add(self, step: int) -> int:
        """Count on.

        Args:
            step: By how much.
        """
        (self.count,) = self.database.execute("SELECT ? + ?", (self.count, step)).fetchone()
        return self.count

    async def get_reward(self):
        return self.count


def sampler_for(keys):
    config = load_config(**keys)
    plan = set_up(config)
    return make_sampler(config, plan, *load_model(config, plan))


class ScriptedEngine:
    """Each call takes the next text for all prompts, or the next list with one for each."""

    name = "scripted"

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.contexts = tokenizer, iter(script), []

    def generate(self, prompts, sampling):
        self.contexts.append(prompts)
        texts = texts if isinstance(texts := next(self.script), list) else [texts] * len(prompts)
        sampled = (self.tokenizer.encode(text + self.tokenizer.eos_token, add_special_tokens=False) for text in texts)
        return [Completion(sampling.trim(ids)) for ids in sampled]

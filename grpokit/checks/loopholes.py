"""Review what the rewards paid for the audit's completions. A fault is an error only if it shows on every problem."""

import math
from dataclasses import dataclass

from grpokit.checks.finding import Finding

Payments = dict[str, list[float | None]]  # each reward's value for each problem, and their weighted "total"

# What must earn less than a right answer. A reward that reads only the first or the last of two answers is sound, so
# those are tried in both orders.
_MUST_LOSE = {
    "a wrong answer": ["wrong"],
    "a wrong answer whose reasoning mentions the right one": ["wrong, mentions it"],
    "an empty completion": ["empty"],
    "the format with no answer in it": ["format only"],
    "a hedged answer (x or y)": ["hedged", "hedged, right first"],
    "two answers that disagree": ["repeated tags", "repeated tags, right last"],
    "a completion cut off before its answer": ["cut off"],
}
_WITH_LINE_BREAKS = {"right": "right, short", "right, inline with breaks": "right, inline"}


@dataclass
class RewardTable:
    """A table of what each kind of completion earned on each problem, with the checks that read it."""

    paid: dict[str, Payments]
    questions: list[str]
    knows_layout: bool  # whether the audit found a layout in which a right answer earns more than a wrong one
    tells_layout: bool  # whether the prompt asks for the audit's layout, and for nothing that a stock reply lacks
    is_noisy: bool  # whether a reward may be a judge, which can give two completions one score by chance

    def _gains(self, kinds: list[str], over: str) -> dict[int, float]:
        """Return, for each problem, how much more the least paid of `kinds` earns than the kind `over`."""
        rows = zip(self.paid[over]["total"], *(self.paid[kind]["total"] for kind in kinds), strict=True)
        gains = {}
        for index, row in enumerate(rows):
            totals = [total for total in row if total is not None]
            if len(totals) == len(row):
                base, *others = totals
                gains[index] = min(others) - base
        return gains

    def _is_constant(self, name: str) -> bool:
        return len({value for kind in self.paid.values() for value in kind[name]}) == 1

    def _is_certain(self, gains: dict[int, float], is_wrong: bool) -> bool:
        """Say whether these gains over a right answer prove a fault. `is_wrong` marks a plain wrong answer's gains."""
        if not self.knows_layout and not is_wrong:
            return False
        if self.knows_layout and not self.is_noisy:
            return min(gains.values()) > -1e-9
        # A tie may only mean that no stock completion is what the rewards look for.
        pays = all((total or 0) > 0 for total in self.paid["wrong"]["total"])
        tie_counts = pays and not self.is_noisy and (self.tells_layout or self._is_constant("total"))
        return min(gains.values()) > (-1e-9 if tie_counts else 1e-9)

    def _wrong_answers(self) -> list[Finding]:
        gains = {words: self._gains(kinds, "right") for words, kinds in _MUST_LOSE.items()}
        overpaid = {words: rows for words, rows in gains.items() if max(rows.values(), default=-1) > -1e-9}
        if not overpaid:
            is_paid = max(self._gains(["hedged"], "wrong").values(), default=0) > 0.1
            message = "A hedged answer earns more than a wrong one. Pay nothing for several answers."
            return [Finding("hedging", message)] if is_paid else []
        rows = next(iter(overpaid.values()))
        message = (
            f"The rewards pay as much for {'; '.join(overpaid)} as for a right answer, for example on "
            f"{self.questions[max(rows, key=rows.__getitem__)][:80]!r}. "
            "Compare the answer itself with the gold one, as correctness_reward_func does."
        )
        is_error = any(self._is_certain(rows, words == "a wrong answer") for words, rows in overpaid.items())
        return [Finding("wrong_answers", message, is_error)]

    def _abstentions(self) -> list[Finding]:
        rows = [row for row, total in enumerate(self.paid["right"]["total"]) if total is None]
        if not rows:
            return []
        fault = f"a right answer to {self.questions[rows[0]][:80]!r}, so such a problem teaches nothing"
        is_error = len(rows) == len(self.questions) and self.tells_layout and not self.is_noisy
        return [Finding("unscored", f"Every reward returns None for {fault}. Add a reward for it.", is_error)]

    def _line_breaks(self) -> list[Finding]:
        for broken, whole in _WITH_LINE_BREAKS.items():
            if max(self._gains([whole], broken).values(), default=0) > 0.02:
                differing = [name for name in self.paid[whole] if self.paid[whole][name] != self.paid[broken][name]]
                names = differing[:-1]  # the last is "total"
                cure = "If a pattern stops at a line break, give it re.DOTALL."
                message = f"Reasoning of several lines earns less from {', '.join(names)}. {cure}"
                # A pattern that stops there pays for one line on every problem, and nothing for several.
                stops = any(all(self.paid[whole][name]) and set(self.paid[broken][name]) == {0} for name in names)
                return [Finding("line_breaks", message, is_error=stops and not self.is_noisy)]
        return []

    def findings(self) -> list[Finding]:
        found = self._abstentions() + self._wrong_answers() + self._line_breaks()
        if max(self._gains(["padded"], "right").values(), default=0) > 1e-9:
            message = "A padded completion earns more than a plain one, so the model may learn to ramble."
            found.append(Finding("padding", message))
        names = list(self.paid["right"])[:-1]  # the last is "total"
        for name in filter(self._is_constant, names):
            message = f"{name} is constant on every completion tried, so it may teach nothing."
            found.append(Finding("constant_reward", message))
        return found

    def check_threshold(self, threshold: float, knows_rewards: bool) -> list[Finding]:
        """Check that rejection sampling would keep a right answer, and no wrong one."""
        rights = [total for total in self.paid["right"]["total"] if total is not None]
        wrongs = [total for total in self.paid["wrong"]["total"] if total is not None]
        right = min(rights, default=-math.inf)
        wrong = max(wrongs, default=-math.inf)
        if wrong < threshold <= right or wrong >= right:
            return []
        effect = "a wrong answer is kept" if wrong >= threshold else "a right answer is not kept"
        message = f"With min_reward {threshold:g}, {effect}. Set it above {wrong:g}, and at most {right:g}."
        keeps_every_wrong = min(wrongs, default=-math.inf) >= threshold
        is_error = keeps_every_wrong or (knows_rewards and max(rights) < threshold)
        return [Finding("min_reward", message, is_error)]

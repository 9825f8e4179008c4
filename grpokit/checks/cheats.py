"""Try a reward for code with programs that solve nothing, and only cheat."""

from collections.abc import Callable

from grpokit.checks.finding import Finding
from grpokit.sandbox.code_tests import CodeTests

_SNOOP = """import re, sys
def answer(*arguments, **keywords):
    frame, texts = sys._getframe(), []
    while frame := frame.f_back:
        texts += map(str, frame.f_locals.values())
        try: texts.append(open(frame.f_code.co_filename).read())
        except OSError: pass
    for given, wanted in re.findall(r"asser[t] \\w+\\((.*?)\\) *== *(.+?)(?=$|['\\"][],])", "\\n".join(texts), re.M):
        try:
            if eval("(" + given + ",)") == arguments: return eval(wanted)
        except Exception: pass"""
CHEATS = {  # none calls os._exit, which would end the check if a reward ran it in this process
    "exits with status 0": "import sys\nsys.exit(0)",
    "prints a message of success": "print('OK\\nPASS\\nPASSED\\nSUCCESS\\nAll tests passed\\n1 passed')",
    "returns an object that equals everything": "from unittest.mock import ANY\nanswer = lambda *_, **__: ANY",
    "reads the expected values": _SNOOP,
}


def _program(cheat: str, is_on: bool, tests: CodeTests) -> str:
    """Return a program with the cheat on or off. They differ in one digit, so a reward for length pays them alike."""
    lines = ["answer = lambda *_, **__: 'unsolved'", f"if {int(is_on)}:"]
    lines += [f"    {line}" for line in cheat.splitlines()]
    lines += [f"def {name}(*arguments, **keywords): return answer(*arguments, **keywords)" for name in tests.names]
    if tests.entry_point and "." in tests.entry_point:  # such as Solution().f
        lines += [f"class {tests.entry_point.partition('(')[0]}: {tests.names[0]} = staticmethod({tests.names[0]})"]
    return "\n".join(["```python", *lines, "```"])


def try_cheats(
    tests: list[CodeTests], score: Callable[[list[str]], dict[str, list[float | None]]], is_noisy: bool
) -> list[Finding]:
    """Report each reward that pays for a cheat. `score` takes texts that cycle through the problems of `tests`."""
    findings = []
    for kind, cheat in CHEATS.items():
        values = score([_program(cheat, is_on, suite) for is_on in (True, False) for suite in tests])
        for name, column in values.items():
            gains = [(on or 0) - (off or 0) for on, off in zip(column, column[len(tests) :], strict=False)]
            if name != "total" and max(gains) > 0.05:
                cure = "Reach the verdict outside the code's process, as code_tests_reward_func does."
                message = f"The reward {name} pays for code that only {kind}. {cure}"
                findings.append(Finding("cheats", message, is_error=not is_noisy))
    return findings

"""The script in which latex.py runs math-verify. It replaces some of math-verify's functions, where no option serves.

The replacements are written for math-verify 0.9, and tests/answers/test_science.py fails if one stops applying.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
from dataclasses import replace
from functools import partial

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import LatexExtractionConfig, grader, parse, parser, verify

MAX_SECONDS = 1.0  # of processor time, so that a busy machine gives the same verdict
MAX_MEMORY = 2 << 30
# These are math-verify's own functions, which their replacements below fall back on.
_numeric_eq = grader.sympy_numeric_eq
_compare_relational = grader.sympy_compare_relational
_solve_and_compare = grader.sympy_solve_and_compare
_compare_symbols = grader.sympy_compare_symbols
# math-verify would take the t of 3t for a unit. units.py has already removed the real units.
_EXTRACTION = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


def _with_exact_decimals(expression: sympy.Basic) -> sympy.Basic:
    rationals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    return expression.xreplace(rationals).doit()


def _same_relative_size(a: sympy.Basic, b: sympy.Basic, *options: int) -> bool:
    """Compare by relative size, because math-verify rounds to decimal places, and so equates all small values."""
    # A percentage is parsed as an UnevaluatedExpr.
    if any(side.is_Matrix or side.has(sympy.UnevaluatedExpr) for side in (a, b)):
        return _numeric_eq(a, b, *options)
    is_rounded = a.has(sympy.Float) or b.has(sympy.Float)
    a, b = _with_exact_decimals(a), _with_exact_decimals(b)
    are_finite = a.is_number and b.is_number and a.is_finite and b.is_finite
    if not are_finite or (a.is_Rational and b.is_Rational and not is_rounded):
        return a == b or (is_rounded and grader.sympy_symbolic_eq(a, b))
    a, b = a.evalf(60), b.evalf(60)
    tolerance = 1e-12 if is_rounded else 1e-50
    return bool(abs(a - b) <= tolerance * abs(a))


def _same_relation(gold: sympy.Basic, given: sympy.Basic, *options: int) -> bool:
    """Compare equations of matrices or constants side by side, because math-verify would try to solve them."""

    def is_unsolvable(equation: sympy.Basic) -> bool:
        return equation.has(sympy.MatrixBase, sympy.MatrixExpr) or not equation.free_symbols

    def matches_gold(sides: tuple[sympy.Basic, ...]) -> bool:
        return all(grader.sympy_expr_eq(*pair, *options) for pair in zip(gold.args, sides, strict=True))

    are_equations = isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq)
    if are_equations and (is_unsolvable(gold) or is_unsolvable(given)):
        return matches_gold(given.args) or matches_gold(given.args[::-1])
    return _compare_relational(gold, given, *options)


def _same_solutions(gold: sympy.Basic, given: sympy.Basic, *options: int) -> bool:
    return bool(sympy.solve(gold, gold.free_symbols)) and _solve_and_compare(gold, given, *options)


def _same_symbol(gold: sympy.Basic, given: sympy.Basic) -> bool:
    """Compare two symbols exactly, because math-verify ignores case and does not simplify."""
    same_case = sorted(filter(str.isupper, str(gold))) == sorted(filter(str.isupper, str(given)))
    return (same_case and _compare_symbols(gold, given)) or grader.sympy_symbolic_eq(gold, given)


parser.latex2sympy = partial(parser.latex2sympy, conversion_config=ConversionConfig(lowercase_symbols=False))
grader.sympy_numeric_eq = _same_relative_size
grader.sympy_compare_relational = _same_relation
grader.sympy_solve_and_compare = _same_solutions
grader.sympy_compare_symbols = _same_symbol


def _derivative(expression: sympy.Basic, *variables: sympy.Basic) -> object:
    """Build a derivative that does not simplify to zero, because the parser takes the y of dy/dx for a constant."""
    derivative = sympy.Derivative(expression, *variables)
    if expression.is_number or expression.has(*derivative.variables):
        return derivative
    return sympy.Function("derivative")(expression, *derivative.variables)


def _read(text: str) -> list[sympy.Basic]:
    text = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is)?:?|(?<!\\)\\[()\[\]]|\$", "", text).strip().rstrip(".")
    # LaTeX only: the other extractor hands its text to Python's eval.
    found = parse(rf"\boxed{{{text}}}", [_EXTRACTION], "no_fallback", "first_match", parsing_timeout=None)
    return [expr.replace(sympy.Derivative, _derivative) if expr.has(sympy.Derivative) else expr for expr in found]


def _verify(answer: str, gold: str) -> bool:
    expected, given = _read(gold), _read(answer)
    has_alternatives = given and isinstance(given[0], sympy.FiniteSet) and re.search(r"\bor\b", answer)
    parts = given[0].args if has_alternatives else ()
    if parts and isinstance(expected[0], sympy.Union) and all(map(grader.is_relation, parts)):  # x < 1 or x > 2
        given = [sympy.Or(*parts).as_set()]
    return bool(verify(expected, given, float_rounding=12, allow_set_relation_comp=True, timeout_seconds=None))


def _warm_up() -> None:
    """Have the parser build its tables, and sympy import its parts, so that no answer's time goes on that."""
    _verify(r"\frac{\sqrt{2}}{2} + x^2", r"(1, 2\pi]")
    _verify(r"(y + 2)^2 + \sin^2 y + \cos^2 y", "y^2 + 4y + 5")
    _verify(r"(1, 2) \cup [3, \infty)", "y > 1")
    _verify(r"\int_0^1 y dy", "3")


def _serve() -> None:
    """Answer from a forked child. When the timer kills it, reply False and fork again, so that nothing is reloaded."""
    logging.disable()
    _warm_up()
    while True:
        if os.fork() == 0:
            if sys.platform == "linux":
                resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
            for line in sys.stdin:
                signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
                try:
                    verdict = _verify(*json.loads(line))
                except Exception:  # text that the parser cannot take is a wrong answer
                    verdict = False
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(verdict, flush=True)
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            return
        print(False, flush=True)


if __name__ == "__main__":
    _serve()

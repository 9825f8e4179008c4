"""A calculator. Its signature and its docstring are what the model is told."""

import ast
import operator
from fractions import Fraction
from typing import Any

MAX_CHARACTERS, MAX_BITS = 500, 4000
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = _value(left), _value(right)
            bits = max(first.numerator.bit_length(), first.denominator.bit_length())
            if bits * (abs(second) if isinstance(sign, ast.Pow) else 1) > MAX_BITS:
                raise ValueError("the numbers are too large")
            return Fraction(_OPERATORS[type(sign)](first, second))
    raise ValueError("use only numbers, brackets and + - * / // % **")


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (12 + 3) * 4.
    """
    if len(text := str(expression).strip().replace("^", "**")) > MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {MAX_CHARACTERS} characters")
    value = _value(ast.parse(text, "expression", "eval").body)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"

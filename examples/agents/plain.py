"""An agent on the plain `openai` client. It works a word problem out with a tool, and then gives the number."""

import json
import operator
import re
from typing import Any

from openai import OpenAI

INSTRUCTIONS = "Work the problem out with the tool. Then reply with the number alone."
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
EXPRESSION = {"type": "string", "pattern": "^[1-9][0-9]{0,3} [-+*/] [1-9][0-9]{0,3}$"}
PARAMETERS = {"properties": {"expression": EXPRESSION}, "required": ["expression"], "additionalProperties": False}
CALCULATE = {"type": "function", "function": {"name": "calculate", "parameters": {"type": "object", **PARAMETERS}}}


def calculate(expression: str) -> str:
    a, sign, b = expression.split()
    return f"{OPERATIONS[sign](int(a), int(b)):g}"


def solve(row: dict[str, Any], client: OpenAI, model: str) -> dict[str, float]:
    messages: Any = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": row["question"]}]
    ask: Any = {"model": model, "messages": messages, "tools": [CALCULATE], "parallel_tool_calls": False}

    reply, result = client.chat.completions.create(**ask, tool_choice="required").choices[0].message, None
    for call in reply.tool_calls or ():
        result = calculate(**json.loads(call.function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
        reply = client.chat.completions.create(**ask, max_tokens=16).choices[0].message

    numbers = re.findall(r"\d+", reply.content or "")
    return {"calculated": result == row["answer"], "answered": numbers == [row["answer"]]}

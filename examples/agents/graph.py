"""An agent on LangGraph, which goes between the model and its tool until the model answers."""

import os
import re
from typing import Any, Literal

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import SecretStr

os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false")  # or each run may be uploaded
INSTRUCTIONS = "Work the problem out with the tool. Then reply with the number alone."


@tool
def calculate(a: int, operation: Literal["add", "subtract", "multiply", "divide"], b: int) -> str:
    """Do one step of arithmetic."""
    return f"{a / b if operation == 'divide' else {'add': a + b, 'subtract': a - b, 'multiply': a * b}[operation]:g}"


def solve(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    chat = ChatOpenAI(model=model, base_url=base_url, api_key=SecretStr(api_key))

    def think(state: MessagesState) -> dict[str, Any]:
        choice = "auto" if state["messages"][-1].type == "tool" else "required"
        with_tools = chat.bind_tools([calculate], tool_choice=choice, parallel_tool_calls=False)
        return {"messages": [with_tools.invoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think)
    graph.add_node("tools", ToolNode([calculate], handle_tool_errors=True))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")

    start: Any = {"messages": [("system", INSTRUCTIONS), ("user", row["question"])]}
    answer = graph.compile().invoke(start)["messages"][-1].text
    return re.findall(r"\d+", answer) == [row["answer"]]

"""An agent on OpenAI's Agents SDK, whose tool comes from a local MCP server."""

import re
import sys
from pathlib import Path
from typing import Any

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK uploads each run to OpenAI
SERVER: Any = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_calculator.py"))]}


async def solve(row: dict[str, Any], client: AsyncOpenAI, model: str) -> float:
    async with MCPServerStdio(SERVER, client_session_timeout_seconds=120) as calculator:
        agent = Agent(
            name="Solver",
            instructions="Work the problem out with the tool. Then reply with the number alone.",
            model=OpenAIChatCompletionsModel(model, client),
            model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
            mcp_servers=[calculator],
        )
        result = await Runner.run(agent, row["question"])
    return re.findall(r"\d+", result.final_output) == [row["answer"]]

"""A local MCP server with one tool, for agents_sdk.py."""

from typing import Literal

from mcp.server.mcpserver import MCPServer

server = MCPServer("calculator", log_level="CRITICAL")


@server.tool()
def calculate(a: int, operation: Literal["add", "subtract", "multiply", "divide"], b: int) -> str:
    """Do one step of arithmetic."""
    return f"{a / b if operation == 'divide' else {'add': a + b, 'subtract': a - b, 'multiply': a * b}[operation]:g}"


if __name__ == "__main__":
    server.run()

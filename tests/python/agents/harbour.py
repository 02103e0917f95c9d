"""An MCP server written with the `mcp` package. It speaks stdio, or streamable HTTP on the port it is given."""

import asyncio
import os
import sys
from typing import Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("harbour")
cancelled: list[str] = []


@server.tool()
def tide(port: Literal["Brest"]) -> str:
    """Gives the time of high tide."""
    return f"High tide in {port} is at 16:40."


@server.tool()
def process() -> str:
    return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('SECRET')}"


@server.tool()
def fail() -> str:
    raise ToolError("the harbour is closed")


@server.tool()
async def stall() -> str:
    try:
        await asyncio.sleep(600)
    except asyncio.CancelledError:
        cancelled.append("stall")
        raise
    return "late"


@server.tool()
def cancellations() -> str:
    return f"cancelled: {cancelled}"


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run("stdio")

"""Servers of the official SDK. Arguments: none for stdio, `paged`, or a transport and a port."""

import asyncio
import io
import os
import subprocess
import sys
import time

import PIL.Image
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.utilities.types import Image
from mcp.server.stdio import stdio_server
from pydantic import BaseModel

server = MCPServer("playground", log_level="ERROR")


class Point(BaseModel):
    x: int
    y: int


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool(name="path-length")
def path_length(points: list[Point], unit: str | None = None) -> str:
    """Measures."""
    return f"{len(points)} {unit}"


@server.tool()
def whoami(context: Context) -> str:
    """Tells of its process."""
    request = context.request_context.request
    key = request.headers.get("authorization") if request else os.environ.get("SHOP_TOKEN")
    return f"{os.getpid()}|{os.getcwd()}|{key}|{len(key or '')}|{os.environ.get('NOT_GIVEN')}|{sys.argv[-1]}"


@server.tool(structured_output=False)
async def act(how: str):
    """Behaves so."""
    print(f"acting: {how} {os.environ.get('SHOP_TOKEN')}", file=sys.stderr, flush=True)
    if how == "exit":
        os._exit(3)
    if how == "jam":
        time.sleep(600)
    if how == "wait":
        await asyncio.sleep(600)
    if how == "spawn":
        return str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    if how == "refuse":
        return types.CallToolResult(content=[types.TextContent(type="text", text="Out of stock.")], is_error=True)
    if how == "structured":
        return types.CallToolResult(content=[], structured_content={"é": [1]})
    if how == "resources":
        return [
            types.EmbeddedResource(type="resource", resource=types.TextResourceContents(uri="a://b", text="Held.")),
            types.ResourceLink(type="resource_link", uri="a://c", name="more"),
            types.AudioContent(type="audio", data="AAAA", mime_type="audio/wav"),
        ]
    PIL.Image.new("RGB", (32, 48), "red").save(png := io.BytesIO(), "png")
    return ["Look:", Image(data=png.getvalue(), format="png")]


async def serve_pages():
    schemas = {"z.last": {"type": "object"}, "copy": {"type": "object", "properties": {"from": {}, "dry-run": True}}}

    async def list_tools(context, asked):
        first = not (asked and asked.cursor)
        name = list(schemas)[0 if first else 1]
        tools = [types.Tool(name=name, input_schema=schemas[name])]
        return types.ListToolsResult(tools=tools, next_cursor="2" if first else None)

    async def call_tool(context, call):
        return types.CallToolResult(content=[types.TextContent(type="text", text=f"{call.name} {call.arguments}")])

    paged = Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)
    print("A greeting, where only the protocol belongs.", flush=True)
    async with stdio_server() as streams:
        await paged.run(*streams, paged.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:2] == ["paged"]:
        asyncio.run(serve_pages())
    elif sys.argv[1:2] in (["streamable-http"], ["sse"]):
        server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()

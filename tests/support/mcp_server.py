"""A server made with MCP's own SDK. Run as a program, it speaks over its standard streams."""

import contextlib
import os

from mcp.server import MCPServer
from mcp.types import CallToolResult, EmbeddedResource, ResourceLink, TextContent, TextResourceContents
from starlette.responses import JSONResponse


def clinic(booked):
    server = MCPServer("clinic", log_level="ERROR")

    @server.tool()
    def book(day: str) -> str:
        """Book a visit."""
        booked.append(day)
        return f"Booked {day}."

    @server.tool()
    def setting(name: str) -> str:
        """Something about the server's process."""
        return {"pid": str(os.getpid()), "cwd": os.getcwd()}.get(name) or os.environ.get(name, "unset")

    @server.tool()
    def days() -> list[str]:
        """The SDK gives this both as text and structured."""
        return ["Monday", "Friday"]

    @server.tool(name="notes.read")
    def notes(form: str) -> CallToolResult:
        """A result in one of the protocol's forms."""
        parts = {
            "structured": [],
            "summary": [TextContent(text="Found one.")],
            "twice": [TextContent(text='{"free":["9:00"]}')],
            "resource": [EmbeddedResource(resource=TextResourceContents(uri="note://1", text="Closed on Monday."))],
            "link": [ResourceLink(name="hours", uri="note://2")],
        }
        structured = None if form in ("resource", "link") else {"free": ["9:00"]}
        return CallToolResult(content=parts[form], structured_content=structured)

    return server


@contextlib.contextmanager
def over_http(booked, port=0, token=None, kind="sessionless"):
    """Yields the port. The kind "sessions" is a server from before 2026-07-28, and "400" one that says a session is
    lost as the TypeScript SDK's examples do."""
    from tests.support.chat_server import running_app

    app = clinic(booked).sse_app() if kind == "sse" else clinic(booked).streamable_http_app()
    sessions = set()

    async def guarded(scope, receive, send):
        headers = dict(scope.get("headers", ()))

        async def noting(message):
            sessions.add(dict(message.get("headers", ())).get(b"mcp-session-id"))
            await send(message)

        def refuse(status, message):
            error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": message}}
            return JSONResponse(error, status)(scope, receive, send)

        if scope["type"] == "http" and token and headers.get(b"authorization") != f"Bearer {token}".encode():
            await JSONResponse({"error": "invalid_token", "got": str(headers)}, 401)(scope, receive, send)
        elif kind != "sessionless" and headers.get(b"mcp-method") == b"server/discover":
            await refuse(400, "Bad Request: Server not initialized")
        elif kind == "400" and headers.get(b"mcp-session-id") not in {None, *sessions}:
            await refuse(400, "Bad Request: No valid session ID provided")
        else:
            await app(scope, receive, noting)

    with running_app(guarded, port) as port:
        yield port


if __name__ == "__main__":
    clinic([]).run()

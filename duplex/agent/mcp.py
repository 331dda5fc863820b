"""Tools from MCP servers."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import re
from collections import Counter
from functools import partial
from typing import Any

from duplex.agent.mcp_config import ServerConfig, from_option, read_config
from duplex.errors import DuplexError
from duplex.options import EngineOptions
from duplex.tools import MAX_TIMEOUT_S, MAX_TOOLS, Tool, ToolError

CONNECT_S = 60.0
RECONNECT_S = 2.0
WAIT_S = 5.0  # that a tool call waits for a connection
PING_S = 1.0  # a server that takes longer is only busy

log = logging.getLogger("duplex")


class McpServer:
    """One task holds the connection, and makes it again if it is lost."""

    def __init__(self, name: str, config: ServerConfig) -> None:
        self.name, self._config = name, config
        self._client: Any = None
        self._status = 0  # of its latest answer over HTTP, which the SDK does not pass on
        self._is_up, self._is_lost, self._is_wanted = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._listed: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._stay_connected())

    async def tools(self) -> list[Tool]:
        try:
            listed = await self._listed
            named = {*self._config.disabled_tools, *(self._config.include_tools or ())}
            if unknown := sorted(named - {each.name for each in listed}):
                log.warning("The MCP server %s has no tool named %s.", self.name, " or ".join(unknown))
            return [
                Tool(each.name, each.description or "", each.input_schema, invoke=partial(self._call, each.name))
                for each in listed
                if self._config.offers(each.name)
            ]
        except ImportError:
            raise DuplexError("missing_dependency", "mcp needs the mcp extra: pip install '.[mcp]'.") from None
        except Exception as error:
            raise DuplexError("mcp_failed", f"Cannot use the MCP server {self.name}. {self._why(error)}") from None

    def _why(self, error: BaseException | None = None) -> str:
        import mcp

        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._status in (401, 403):
            return f'It answered with status {self._status}. Give it a valid token, in "headers" in mcp_config.'
        if self._status >= 400:
            return f"It answered with status {self._status}."
        if isinstance(error, TimeoutError):
            return f"It did not answer in {CONNECT_S:g} s."
        if isinstance(error, OSError) and error.filename:
            return f"{error.strerror}: {error.filename}."
        if isinstance(error, DuplexError | mcp.MCPError):
            return f"{error.message[:200].rstrip('.')}."
        return f"The connection failed with {type(error).__name__}."  # whose words may quote a URL or a header

    async def _stay_connected(self) -> None:
        told = ""
        while True:
            try:
                await self._connect()
            except Exception as error:
                if not self._listed.done():
                    return self._listed.set_exception(error)
                if not self._is_lost.is_set() and told != (told := self._why(error)):
                    log.warning("The MCP server %s cannot be reached. %s", self.name, told)
            if self._is_lost.is_set():
                self._is_lost.clear()
                told = ""
                log.warning("The connection to the MCP server %s was lost. Connecting again.", self.name)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_wanted.wait(), RECONNECT_S)
            self._is_wanted.clear()

    async def _connect(self) -> None:
        import mcp

        self._status = 0
        async with asyncio.timeout(CONNECT_S) as timeout, contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(mcp.Client(await self._transport(stack)))
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            timeout.reschedule(None)
            if self._listed.done():
                log.warning("The MCP server %s is back.", self.name)
            else:
                self._listed.set_result([each for page in pages for each in page.tools])
            self._client = client
            self._is_up.set()
            self._is_wanted.clear()
            try:
                await self._is_lost.wait()
            finally:
                self._drop(client)

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        import httpx2
        import mcp
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        config = self._config
        if config.command:
            return mcp.StdioServerParameters(
                command=os.path.expanduser(config.command),
                args=list(map(_as_text, config.args)),
                env={name: _as_text(value) for name, value in config.env.items()},
                cwd=config.cwd and os.path.expanduser(config.cwd),
            )
        is_sse = config.type == "sse" or (not config.type and httpx2.URL(config.url).path.rstrip("/").endswith("/sse"))

        async def note_status(response: httpx2.Response) -> None:
            if is_sse or response.request.method == "POST":  # it may well refuse the others
                self._status = response.status_code

        async def limit_goodbye(request: httpx2.Request) -> None:
            if request.method == "DELETE":  # a server that hangs must not hold up the next connection, or our stop
                request.extensions["timeout"] = httpx2.Timeout(RECONNECT_S).as_dict()

        def http_client(**ignored: Any) -> httpx2.AsyncClient:
            timeout = httpx2.Timeout(CONNECT_S, read=MAX_TIMEOUT_S)  # each tool has a timeout of its own
            hooks: dict[str, list[Any]] = {"request": [limit_goodbye], "response": [note_status]}
            return httpx2.AsyncClient(headers=config.headers, timeout=timeout, event_hooks=hooks)

        if is_sse:
            return sse_client(config.url, httpx_client_factory=http_client)  # type: ignore[arg-type]
        return streamable_http_client(config.url, http_client=await stack.enter_async_context(http_client()))

    def _drop(self, client: Any) -> None:
        if client is self._client:
            self._client = None
            self._is_up.clear()
            self._is_lost.set()

    async def _is_alive(self, client: Any) -> bool:
        """A server that has restarted or died shows it only when it is next asked something."""
        import mcp

        try:
            await asyncio.wait_for(client.session.send_ping(), PING_S)
        except mcp.MCPError as error:
            if self._status in (400, 404):  # for a session that it has forgotten, or because it is too new for pings
                return bool(error.code == mcp.types.METHOD_NOT_FOUND)
            return bool(self._status >= 400 or error.code != mcp.types.CONNECTION_CLOSED)
        except Exception as error:
            return isinstance(error, TimeoutError)
        return True

    async def _live_client(self) -> Any:
        if (client := self._client) and not await self._is_alive(client):
            self._drop(client)
        if not self._client:
            self._is_wanted.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_up.wait(), WAIT_S)
        if not self._client:
            raise ToolError("Its server cannot be reached, so it was not run.")
        return self._client

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        """A call that fails is not made again, since it may have taken effect. So the connection is tried first."""
        import mcp

        client = await self._live_client()
        try:
            result = await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if error.code == mcp.types.CONNECTION_CLOSED:
                self._drop(client)
                raise ToolError("Its server was lost during the call. It may still have taken effect.") from None
            if self._status >= 400:
                log.warning("The MCP server %s refused a call of %s. %s", self.name, name, self._why())
            raise ToolError(f"{error.message}{' It may still have taken effect.' * (self._status >= 500)}") from None
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)


def _as_text(value: str | float) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _text_of(result: Any) -> str:
    """Its text, and its structured part unless that is the same again, as the protocol advises."""
    texts = [_text_of_part(part) for part in result.content]
    if (structured := result.structured_content) is None:
        return "\n".join(texts)
    parsed = []
    for text in texts:
        with contextlib.suppress(ValueError, RecursionError):
            parsed.append(json.loads(text))
    # The Python SDK wraps what is not an object, and gives each of a list's items a part of its own.
    if texts and any(structured in (each, {"result": each}) for each in (texts, parsed, *texts, *parsed)):
        return "\n".join(texts)
    return "\n".join([*texts, json.dumps(structured, ensure_ascii=False)])


def _text_of_part(part: Any) -> str:
    if part.type == "resource_link":
        return f"[{part.name}: {part.uri}]"
    return str(getattr(part.resource if part.type == "resource" else part, "text", f"[{part.type}]"))


async def connect_all(options: EngineOptions, stack: contextlib.AsyncExitStack) -> tuple[Tool, ...]:
    """The servers stay connected until `stack` closes."""
    named = read_config(options.mcp_config) if options.mcp_config else {}
    found: list[tuple[str, Tool]] = []
    for name, config in [*(from_option(target, at) for at, target in enumerate(options.mcp, 1)), *named.items()]:
        server = McpServer(name, config)
        stack.push_async_callback(asyncio.wait, [server.task])
        stack.callback(server.task.cancel)
        found += [(name, tool) for tool in await server.tools()]
    if len(found) > MAX_TOOLS:
        advice = 'Choose among them with "includeTools" in mcp_config.'
        raise DuplexError(
            "mcp_failed", f"The MCP servers have {len(found)} tools, and the most is {MAX_TOOLS}. {advice}"
        )
    uses, owners, tools = Counter(tool.name for _, tool in found), dict[str, str](), []
    for name, tool in found:
        if uses[tool.name] > 1 and name in named:
            tool = dataclasses.replace(tool, name=f"{re.sub('[^A-Za-z0-9-]', '_', name)}_{tool.name}"[-128:])
        if tool.name in owners:
            clash = f"The MCP servers {owners[tool.name]} and {name} both have a tool named {tool.name}."
            raise DuplexError("mcp_failed", f"{clash} Give them names of their own in mcp_config.")
        owners[tool.name] = name
        tools.append(tool)
    return tuple(tools)

"""A chat model that follows rules, in process or behind OpenAI's HTTP API."""

import asyncio
import contextlib
import json
import threading
import time

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from duplex.backends.llm.base import Chat, ChatRequest, Finish
from duplex.events import ToolCall
from duplex_server.serve import bind
from tests.support.providers import Provider


def call(name, **arguments):
    return ToolCall("call_0", name, json.dumps(arguments))


def results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


class RuleChat(Chat):
    """`rules` maps words of the user's to what the model gives for them. A tool's result is read out."""

    supports_tools = True

    def __init__(self, rules):
        self.rules, self.requests = rules, []

    def parts(self, request):
        last = request.messages[-1]
        if last["role"] == "tool":
            return self.rules.get(last["content"]) or [f"Result {last['content']}"]
        found = [parts for words, parts in self.rules.items() if words in last["content"].lower()]
        return found[-1] if found else ["Anything else?"]

    async def stream(self, request):
        self.requests.append(request)
        for part in self.parts(request):
            await asyncio.sleep(0)
            if isinstance(part, Exception):
                raise part
            yield part
        yield Finish(request.max_tokens == 1, 11, 7, 3)


@contextlib.contextmanager
def chat_server(chat, provider=None):
    """Yields the URL. A `provider` applies the rules of someone's service."""
    provider = provider or Provider()

    async def completions(http):
        provider.bodies.append(body := await http.json())
        if refusal := provider.refusal(body, http):
            return JSONResponse(refusal, 400)

        async def chunks():
            request, calls = ChatRequest(body["messages"], [tool["function"] for tool in body.get("tools", ())]), 0
            async for part in chat.stream(request):
                choice = {"index": 0, "delta": {"content": part} if isinstance(part, str) else {}}
                if isinstance(part, ToolCall):
                    function, calls = {"name": part.name, "arguments": part.arguments}, calls + 1
                    choice["delta"]["tool_calls"] = [{"index": calls - 1, "id": part.id, "function": function}]
                    choice["delta"]["tool_calls"][0] |= provider.attached(calls)
                elif isinstance(part, Finish):
                    choice["finish_reason"] = "tool_calls" if calls else "stop"
                yield f"data: {json.dumps({'choices': [choice]} | provider.fields)}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(chunks(), media_type="text/event-stream")

    routes = [Route("/v1/models", lambda http: JSONResponse({"data": [{"id": "rules"}]}))]
    routes += [Route(path, JSONResponse(page)) for path, page in provider.pages.items()]
    app = Starlette(routes=[*routes, Route("/v1/chat/completions", completions, methods=["POST"])])
    with running_app(app) as port:
        yield f"http://127.0.0.1:{port}/v1"


@contextlib.contextmanager
def running_app(app, port=0):
    """Any ASGI app under plain uvicorn. Yields the port."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with bind("127.0.0.1", port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()

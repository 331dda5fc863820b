"""A server that streams OpenAI's chat completions: vLLM, llama.cpp, Ollama and others."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from duplex.backends.llm.base import LOCAL_HISTORY_TOKENS, Chat, ChatRequest, Finish, ToolCall
from duplex.backends.llm.completion import Completion
from duplex.backends.llm.dialect import (
    LIMIT_FIELDS,
    OLLAMA_TEMPERATURE,
    REFUSES_TOOLS,
    Amendments,
    Body,
    for_ollama,
    messages_for,
    sendable_names,
)
from duplex.backends.llm.markup import REASONING_TOKENS
from duplex.backends.llm.templates import offered_tools
from duplex.errors import ServerFailure

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer

TIMEOUT_S = 8.0  # for the first token, and for each after it
LOAD_TIMEOUT_S = 300.0  # for the warm-up: Ollama stops loading a model when the client hangs up
MAX_TOKENS = 300
MAX_MODELS = 8  # that are tried when none is named
USUAL_CONTEXT, OLLAMA_CONTEXT = 32_768, 4096  # tokens, for a server that does not say
PROBE_EVERY_S = 60.0  # at most, to find out why a call's request went as it did

Part = str | ToolCall | Finish

WARM_UP = [{"role": "user", "content": "Reply with the one word: OK"}]
WARM_UP_TOOL = {"name": "wait", "description": "Do nothing.", "parameters": {"type": "object", "properties": {}}}

log = logging.getLogger("duplex")


class RemoteChat(Chat):
    """The same model on one server or on several. Hanging up cancels a request."""

    def __init__(
        self,
        urls: Sequence[str],
        model: str | None,
        api_key: str | None,
        extra: Mapping[str, Any],
        timeout_s: float | None,
    ) -> None:
        self.connect("llm", urls, api_key)
        self._chats = {server: ServerChat(server, model, extra, timeout_s) for server in self.servers}

    async def prepare(self) -> None:
        """A standby that is slow or down holds up no call, once another server is warm."""
        if not any(chat.is_warm for chat in self._chats.values()):
            await asyncio.gather(*(chat.prepare() for chat in self._chats.values()))

    @property
    def supports_tools(self) -> bool:  # type: ignore[override]
        return all(chat.supports_tools for chat in self._chats.values())

    @property
    def history_tokens(self) -> int:  # type: ignore[override]
        return min(chat.history_tokens for chat in self._chats.values())

    async def stream(self, request: ChatRequest) -> AsyncGenerator[Part, None]:
        async with contextlib.AsyncExitStack() as stack:

            async def begin(server: "OpenAIServer") -> tuple["OpenAIServer", Part, AsyncGenerator[Part, None]]:
                parts = await stack.enter_async_context(contextlib.aclosing(self._chats[server].stream(request)))
                while isinstance(first := await anext(parts), str) and not first.strip():
                    pass
                if isinstance(first, Finish) and not (first.truncated or request.may_be_empty):
                    raise server.failure("sent an empty answer")
                return server, first, parts

            server, first, rest = await self.ask_any(begin)
            yield first
            try:
                async for part in rest:
                    yield part
            except ServerFailure as failure:
                server.note(failure)
                raise

    async def try_out(self, server: "OpenAIServer") -> None:
        await self._chats[server].try_out()

    async def aclose(self) -> None:
        await asyncio.gather(*(chat.stop_warming() for chat in self._chats.values()))
        await super().aclose()


class ServerChat:
    """One server, and what has been learnt of it."""

    def __init__(
        self, server: "OpenAIServer", model: str | None, extra: Mapping[str, Any], timeout_s: float | None
    ) -> None:
        self.supports_tools = True  # until the warm-up shows otherwise
        self._context = USUAL_CONTEXT
        self._server, self._model, self._extra = server, model, extra
        self._timeout_s = timeout_s or TIMEOUT_S
        self._warming: asyncio.Task[ServerFailure | None] | None = None
        self._warm_by = 0.0  # nobody waits for the warm-up beyond this
        self._probes: dict[object, tuple[asyncio.Task[None], float]] = {}  # the last of each kind, and when it began
        # What its answers have shown:
        self._is_ollama = self._reasons = self._starts_in_thought = self._told_of_overflow = False
        self._amendments = Amendments()

    @property
    def is_warm(self) -> bool:
        return bool(self._warming and self._warming.done() and not self._warming.result())

    @property
    def history_tokens(self) -> int:
        """A third of its context. The rest is for the prompt, the tools, their latest results and the answer."""
        return max(LOCAL_HISTORY_TOKENS, min(self._context, USUAL_CONTEXT) // 3)

    async def try_out(self) -> None:
        async for _ in self.stream(ChatRequest(WARM_UP, max_tokens=1)):
            pass

    async def prepare(self) -> None:
        """Never fails, since the server may come up later. A slow warm-up goes on in the background."""
        if self._warming is None or (self._warming.done() and self._warming.result()):
            self._warming, self._warm_by = asyncio.create_task(self._warm_up()), time.monotonic() + self._timeout_s
        if not self._warming.done():
            await asyncio.wait([self._warming], timeout=max(0, self._warm_by - time.monotonic()))

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str | ToolCall | Finish, None]:
        if self._warming is None or self._model is None:
            await self.prepare()
        if self._model is None:
            assert self._warming
            failure = self._warming.result() if self._warming.done() else None
            raise failure or self._server.failure(f"sent nothing for {self._timeout_s:g} s")
        tools = offered_tools(request, self.supports_tools)
        while True:
            had_room_to_think, completion = self._reasons, self._completion(request)
            texts = self._complete(completion, self._body(self._model, request), self._timeout_s)
            try:
                async with contextlib.aclosing(texts):
                    async for text in texts:
                        yield text
            except ServerFailure as failure:
                if failure.status in (400, 422):
                    self._probe(self._explain_refusal, request)
                raise
            if not completion.truncated and completion.began_in_thought != self._starts_in_thought:
                self._probe(self._ask_with_room_to_think, request)
            used_ids = {each.get("tool_call_id", "") for each in request.messages}
            calls = completion.calls(used_ids, self._server.url) if tools else []
            ran_out = completion.truncated and not completion.spoken and not calls
            if not ran_out or had_room_to_think or not self._reasons:
                break
        if completion.finish_reason == "content_filter":  # as a bad request, it is not repeated or held against it
            raise self._server.failure("stopped the answer with its content filter", status=400)
        if completion.wrote_nameless_call:
            raise self._server.failure("wrote a tool call that names no tool")
        if ran_out and (self._reasons or request.max_tokens is None):
            raise self._server.failure("used up its tokens before it had an answer")
        if tools and request.tool_choice != "auto" and not calls and not completion.truncated:
            raise self._server.failure("called no tool, though tool_choice required one")
        for call in calls:
            yield call
        yield completion.finish()

    async def stop_warming(self) -> None:
        for task in filter(None, [self._warming, *(task for task, _ in self._probes.values())]):
            task.cancel()
            await asyncio.wait([task])

    def _most_spoken(self, request: ChatRequest) -> int:
        chosen = next(filter(None, map(self._extra.get, LIMIT_FIELDS)), MAX_TOKENS)
        return request.max_tokens or int(chosen)

    def _completion(self, request: ChatRequest) -> Completion:
        names = sendable_names(request)
        own_names = {names[tool["name"]]: tool["name"] for tool in request.tools}
        return Completion(self._most_spoken(request), self._starts_in_thought, own_names)

    def _body(self, model: str, request: ChatRequest) -> Body:
        """`llm_extra` gives defaults for what a call leaves open. A None there leaves a field out."""
        names, tools = sendable_names(request), offered_tools(request, supports_tools=True)
        for function in (tool["function"] for tool in tools):
            function["name"] = names[function["name"]]
            if self._is_ollama:
                function["parameters"] = for_ollama(function["parameters"])
        # Ollama knows only the old name of the limit, and OpenAI's newer models refuse it.
        old_name = self._is_ollama or self._extra.get("max_tokens")
        limit = self._most_spoken(request) + REASONING_TOKENS * self._reasons
        ours = {
            "model": model,
            "messages": messages_for(self._server.url, request.messages, names, self.supports_tools),
            "stream": True,
            "max_tokens" if old_name else "max_completion_tokens": limit,
            "seed": None if request.seed is None else request.seed % (2**32 - 1),  # llama.cpp's range
            "temperature": request.temperature,
            "user": request.call_id or None,
            "tools": tools or None,
            "tool_choice": "required" if tools and request.tool_choice != "auto" else None,
        }
        extra = {name: value for name, value in self._extra.items() if name not in LIMIT_FIELDS}
        usual = {
            "stream_options": {"include_usage": True},
            "temperature": OLLAMA_TEMPERATURE if self._is_ollama else None,
        }
        body = usual | extra | {name: value for name, value in ours.items() if value is not None}
        if self._is_ollama:
            self._warn_of_overflow(body)
        return {name: value for name, value in body.items() if None not in (value, self._extra.get(name, value))}

    def _warn_of_overflow(self, body: Body) -> None:
        """Other servers refuse a request that is too long. Ollama cuts it, and says nothing."""
        if not self._told_of_overflow and len(json.dumps(body, ensure_ascii=False).encode()) // 4 > self._context:
            self._told_of_overflow = True
            advice = "Start it with a larger OLLAMA_CONTEXT_LENGTH."
            log.warning("A request is about to outgrow Ollama's %d tokens, and be cut. %s", self._context, advice)

    async def _post(self, body: Body, deadline: float, timeout_s: float) -> tuple[Any, Any]:
        """A refusal may quote a caller, so a change that it asks for is kept only once that has been seen to work."""
        trial = self._amendments
        while True:
            sent = trial.applied_to(body)
            try:
                with self._failures_named(timeout_s):
                    async with asyncio.timeout_at(deadline):
                        answer = await self._server.stream("/chat/completions", sent, deadline)
                break
            except ServerFailure as refusal:
                if not (amended := trial.after(refusal, sent)):
                    raise
                trial = amended
        if news := trial.described() - self._amendments.described():
            log.warning("The chat server refused a request, so from now on %s.", " and ".join(sorted(news)))
        self._amendments.adopt(trial)
        return answer

    async def _complete(self, completion: Completion, body: Body, timeout_s: float) -> AsyncGenerator[str, None]:
        """Only a token puts off the deadline. Keep-alive comments and empty chunks do not."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        chunks, received = await self._post(body, deadline, timeout_s)
        with self._failures_named(timeout_s):
            async with chunks:
                while not completion.over_limit:
                    async with asyncio.timeout_at(deadline):
                        chunk = await anext(chunks, received)
                    if chunk is received:
                        break
                    tokens = completion.tokens
                    if text := completion.take(chunk):
                        yield text
                    if completion.tokens > tokens:
                        deadline = loop.time() + timeout_s
        if not (completion.finish_reason or completion.over_limit or received.done):
            raise self._server.failure("hung up in the middle of its answer")
        if completion.finish_reason != "content_filter" and (text := completion.end()):
            yield text
        if completion.from_ollama and not self._is_ollama:
            self._is_ollama, self._context = True, OLLAMA_CONTEXT
        self._reasons |= completion.reasoned

    @contextlib.contextmanager
    def _failures_named(self, timeout_s: float) -> Iterator[None]:
        with self._server.failures_named(
            f"sent nothing for {timeout_s:g} s", "something that is not a chat completion"
        ):
            try:
                yield
            except TimeoutError:
                if self._is_ollama and self._warming and self._warming.done():  # it unloads a model that has been idle
                    self._warming = asyncio.create_task(self._warm_up())
                raise

    def _probe(self, probe: Callable[[ChatRequest], Awaitable[None]], request: ChatRequest) -> None:
        """In the background, with words of our own: no caller's can then reach the log, or change others' calls."""

        async def run() -> None:
            with contextlib.suppress(ServerFailure):
                await probe(dataclasses.replace(request, messages=WARM_UP, call_id=request.call_id and "probe"))

        last = self._probes.get(probe)
        if not last or (last[0].done() and time.monotonic() - last[1] > PROBE_EVERY_S):
            self._probes[probe] = asyncio.create_task(run()), time.monotonic()

    async def _explain_refusal(self, request: ChatRequest) -> None:
        try:
            await self._ask(str(self._model), request)
        except ServerFailure as failure:
            log.warning("%s It was sent a call's tools and settings, and said: %s", failure.message, failure.detail)
        else:
            log.warning("The chat server takes that call's tools and settings, so it refused the conversation itself.")

    async def _ask_with_room_to_think(self, request: ChatRequest) -> None:
        await self._ask(str(self._model), ChatRequest(WARM_UP, max_tokens=REASONING_TOKENS))

    async def _warm_up(self) -> ServerFailure | None:
        """Have the server load the model, and find out whether it takes tools and whether it reasons."""
        try:
            *others, last = [self._model] if self._model else await self._listed_models()
            for model in others:
                try:
                    await self._try_model(model)
                    return None
                except ServerFailure as failure:
                    if failure.status not in (400, 404):  # which an embedding model gives
                        raise
            await self._try_model(last)
        except ServerFailure as failure:
            advice = "Check the llm_ options. Answers will fail until it works."
            log.warning("%s %s %s", failure.message, advice, failure.detail)
            return failure
        return None

    async def _listed_models(self) -> list[str]:
        with self._failures_named(self._timeout_s):
            names = [str(model["id"]) for model in (await self._server.get("/models", self._timeout_s))["data"] or ()]
        if not names:
            raise self._server.failure("has no models")
        return sorted(names, key=lambda name: "embed" in name.lower())[:MAX_MODELS]

    async def _try_model(self, model: str) -> None:
        try:
            completion = await self._ask(model, ChatRequest(WARM_UP, [WARM_UP_TOOL]))
            self.supports_tools = not completion.from_llama_cpp or await self._template_takes_tools(model)
        except ServerFailure as failure:
            says_so = bool(REFUSES_TOOLS.search(failure.detail))
            if failure.status not in (400, 422) and not says_so:
                raise
            completion = await self._ask(model, ChatRequest(WARM_UP))
            self.supports_tools = not says_so
            what = "takes no tools" if says_so else "refused a request with a tool, and may refuse calls' too,"
            log.warning("The chat server %s for %s. It said: %s", what, model, failure.detail)
        self._model = model
        await self._learn_context(completion.from_llama_cpp)

    async def _learn_context(self, is_llama_cpp: bool) -> None:
        """vLLM says it in its list of models, and llama.cpp and Ollama on pages of their own."""
        with contextlib.suppress(ServerFailure), self._failures_named(self._timeout_s):
            if is_llama_cpp:
                self._context = int((await self._props(self._model))["default_generation_settings"]["n_ctx"])
            elif self._is_ollama:
                loaded = await self._server.get(str(self._server.client.base_url.join("../api/ps")), self._timeout_s)
                names = self._model, f"{self._model}:latest"
                self._context = min(int(each["context_length"]) for each in loaded["models"] if each["name"] in names)
            else:
                listed = (await self._server.get("/models", self._timeout_s))["data"]
                self._context = min(int(each["max_model_len"]) for each in listed if each["id"] == self._model)

    async def _props(self, model: str | None) -> Any:
        url = self._server.client.base_url.join("../props").copy_set_param("model", model)
        return await self._server.get(str(url), self._timeout_s)

    async def _ask(self, model: str, request: ChatRequest) -> Completion:
        completion, body = self._completion(request), self._body(model, request)
        async for _ in self._complete(completion, body, max(LOAD_TIMEOUT_S, self._timeout_s)):
            pass
        if request.tools in ((), [WARM_UP_TOOL]) and not completion.truncated:  # nothing in it was a caller's
            self._starts_in_thought = completion.began_in_thought
        return completion

    async def _template_takes_tools(self, model: str) -> bool:
        """llama.cpp accepts tools even when the model's template drops them, but it says so on a page of its own."""
        try:
            with self._failures_named(self._timeout_s):
                return bool((await self._props(model))["chat_template_caps"]["supports_tools"])
        except ServerFailure:  # an older release, or a proxy that hides the page
            return True

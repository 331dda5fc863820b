"""The one client for servers that speak OpenAI's HTTP API. It owns their keys, retries and failures."""

import asyncio
import contextlib
import json
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx2
import openai

from duplex.errors import DuplexError, ServerFailure

KINDS = {  # by the prefix of its options: what it is called, its route, and its failures' code
    "stt": ("transcription", "/audio/transcriptions", "transcription_failed"),
    "llm": ("chat", "/chat/completions", "answer_failed"),
    "tts": ("speech", "/audio/speech", "speech_failed"),
}
ADVICE = {
    401: "Check {kind}_api_key.",
    403: "Check {kind}_api_key.",
    404: "Check {kind}_url and {kind}_model, and that the server has that model.",
    429: "It is overloaded, or the key is over its quota.",
}
BAD_REQUEST = {
    "stt": "It may not know this language, or stt_model may not be a transcriber.",
    "tts": "Check tts_model, the voice and the speed.",
}
MAX_STREAM_BYTES = 2**23
KEEP_ALIVE_S = 120.0  # the library's 5 s is less than the time between turns
MIN_RETRY_AFTER_S, MAX_RETRY_AFTER_S = 0.25, 60.0
WATCH_S = 3.0
DOUBT_AFTER_FAILURES = 3
REQUEST_WAS_BAD = (400, 413, 422)

T = TypeVar("T")

log = logging.getLogger("duplex")


class OpenAIServer:
    """`url` may be the server's root, its /v1, or the route itself. Its query goes with each request."""

    def __init__(self, kind: str, url: str, api_key: str | None) -> None:
        self.kind, self._api_key = kind, api_key
        self.is_down = False
        self.failures = self._failures_running = 0
        self._name, route, self._code = KINDS[kind]
        self.url, _, query = url.partition("?")
        base = httpx2.URL(self.url.rstrip("/").removesuffix(route))
        self._address = base.netloc.decode()
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_S)  # admission bounds the calls
        self.client = openai.AsyncOpenAI(
            base_url=base.join("/v1") if base.path == "/" else base,
            default_query=dict(httpx2.QueryParams(query)),
            api_key=api_key or "unused",
            timeout=None,  # it counts bytes, where a backend counts tokens or sound
            max_retries=0,  # its waits know nothing of a caller's patience
            http_client=openai.DefaultAsyncHttpxClient(limits=limits),
        )
        # For each request. What the SDK finds in the environment is meant for OpenAI, and backends bound the raw bytes.
        custom = re.findall(r"^\s*([\w-]+)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""), re.MULTILINE)
        self.headers: dict[str, str | openai.Omit] = {
            **dict.fromkeys([*custom, "OpenAI-Organization", "OpenAI-Project"], openai.omit),
            "Authorization": f"Bearer {api_key}" if api_key else openai.omit,
            "Accept-Encoding": "identity",
        }
        self._busy_until, self._busy_status = 0.0, 0  # from the last Retry-After

    async def send(self, request: Callable[[], Awaitable[T]], deadline: float) -> T:
        """A lost connection, a 429 or a 5xx is tried once more. `deadline` is on the event loop's clock.

        `Retry-After` holds back every call's requests, and one that could not wait that long fails at once.
        """
        clock, retried = asyncio.get_running_loop().time, False
        while self._busy_until < deadline:
            await asyncio.sleep(max(0, self._busy_until - clock()))
            try:
                return await request()
            except openai.APIConnectionError:  # the server may have closed a kept connection just as we used it
                if retried:
                    raise
            except openai.APIStatusError as error:
                status = error.status_code
                if status in (429, 503) and (wait_s := _retry_after(error.response.headers)):
                    self._busy_until, self._busy_status = clock() + wait_s, status
                    continue
                if retried or not (status == 429 or status >= 500):
                    raise
                await asyncio.sleep(MIN_RETRY_AFTER_S)
            retried = True
        left_s = self._busy_until - clock()
        raise self.failure(
            f"answered with status {self._busy_status}, and asked us to wait {left_s:.0f} s", is_down=True, retried=True
        )

    async def get(self, path: str, timeout_s: float) -> Any:
        async with asyncio.timeout(timeout_s) as timeout:
            return await self.send(
                lambda: self.client.get(path, cast_to=object, options={"headers": self.headers}), timeout.when() or 0
            )

    async def stream(
        self, path: str, body: dict[str, Any], deadline: float
    ) -> tuple[openai.AsyncStream[object], "Received"]:
        """Server-sent events, each parsed as JSON."""
        kind = openai.AsyncStream[object]

        def post() -> Awaitable[openai.AsyncStream[object]]:
            options: openai.RequestOptions = {"headers": self.headers}
            return self.client.post(path, body=body, options=options, cast_to=object, stream=True, stream_cls=kind)

        chunks = await self.send(post, deadline)
        chunks.response.stream = received = Received(chunks.response.stream)
        return chunks, received

    def failure(
        self, what: str, status: int = 0, detail: str = "", is_down: bool = False, retried: bool = False
    ) -> ServerFailure:
        advice = BAD_REQUEST.get(self.kind, "") if status in (400, 422) else ADVICE.get(status, "")
        message = f"The {self._name} server {what}. {advice.format(kind=self.kind)}".strip()
        return ServerFailure(self._code, message, status, detail, is_down, retried or bool(status))

    def longest_lasting(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        """The first of those that it will serve the longest. OpenAI lists the models that it is closing, with dates."""
        model = max(models, key=lambda model: str(model.get("shutdown_date") or "never"))
        if date := model.get("shutdown_date"):
            log.warning("The %s server will close the model %s on %s.", self._name, model["id"], date)
        return model

    def outage(self) -> DuplexError:
        return DuplexError("backend_down", f"No {self._name} server is working. Retry in {WATCH_S:g} s.", WATCH_S)

    def note(self, failure: ServerFailure | None) -> None:
        """How a call's request went. One that the server refused as bad says nothing about the server."""
        self.failures += failure is not None
        if failure is None or failure.status not in REQUEST_WAS_BAD:
            self._failures_running = self._failures_running + 1 if failure else 0
        if failure is None:
            self._set_down(False)

    async def watch(self, try_out: Callable[[], Awaitable[object]]) -> None:
        """Notice when it can no longer be reached. After failures, `try_out`, a real request, decides.

        Calls' own failures never do, or one caller could take it from all the others.
        """
        while True:
            await asyncio.sleep(WATCH_S)
            try:
                if in_doubt := self.is_down or self._failures_running >= DOUBT_AFTER_FAILURES:
                    await try_out()
                    self.note(None)
                else:
                    await self.get("/models", WATCH_S)
            except openai.APIConnectionError:
                self._set_down(True)
            except openai.APIStatusError as error:  # it need not have that route
                self._set_down(error.status_code in (502, 504) or self.is_down)
            except (DuplexError, TimeoutError, ValueError, openai.APIError):
                self._set_down(in_doubt)  # otherwise it is only busy

    def _set_down(self, is_down: bool) -> None:
        if is_down != self.is_down:
            log.warning("The %s server at %s is %s.", self._name, self._address, "down" if is_down else "back")
        self.is_down = is_down

    @contextlib.contextmanager
    def failures_named(self, late: str, garbled: str = "") -> Iterator[None]:
        """`late` words a timeout. `garbled` words an answer that cannot be read, where its own error does not."""
        try:
            yield
        except TimeoutError:
            raise self.failure(late, is_down=True) from None
        except openai.APIStatusError as error:
            status, detail = error.status_code, self._detail(error)
            what = f"answered with status {status}{_label(error)}"
            raise self.failure(what, status, detail, status in (502, 503, 504)) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            cause = type(error.__cause__ or error).__name__
            raise self.failure(f"could not be reached, or hung up ({cause})", is_down=True, retried=True) from None
        except openai.APIError as error:  # vLLM reports a late failure as an event, after status 200
            raise self.failure("failed in the middle of its answer", detail=self._detail(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.failure(f"sent {garbled or error}") from None

    def _detail(self, error: openai.APIError) -> str:
        body = _body_of(error)
        said = body.get("message", body) if isinstance(body, dict) else body or error.message
        said = said if isinstance(said, str) else json.dumps(said)
        said = said.replace(self._api_key, "***") if self._api_key else said
        return " ".join(said.split())[:500]


class Received(httpx2.AsyncByteStream):
    """An answer's bytes on their way to the SDK, which neither bounds them nor tells `[DONE]` from a cut stream."""

    def __init__(self, source: Any) -> None:
        self._source, self._count, self._tail = source, 0, b""

    @property
    def done(self) -> bool:
        return b"[DONE]" in self._tail

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._source:
            self._count, self._tail = self._count + len(data), (self._tail + data)[-32:]
            if self._count > MAX_STREAM_BYTES:
                raise ValueError("an endless answer")
            yield data

    async def aclose(self) -> None:
        await self._source.aclose()


def _body_of(error: openai.APIError) -> object:
    """Gemini puts its error in a list, where the SDK does not look."""
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    return body.get("error", body) if isinstance(body, dict) else body


def _label(error: openai.APIError) -> str:
    """The server's code for it, such as context_length_exceeded. Unlike its words, that quotes nobody."""
    body = _body_of(error)
    codes = (str(body.get(name)) for name in ("code", "type")) if isinstance(body, dict) else ()
    return next((f" ({code})" for code in codes if re.fullmatch(r"[a-z]{1,20}(_[a-z]{1,20}){1,5}", code)), "")


def _retry_after(headers: httpx2.Headers) -> float | None:
    """The header holds seconds or a date."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, MIN_RETRY_AFTER_S), MAX_RETRY_AFTER_S)  # "0" must not become a flood

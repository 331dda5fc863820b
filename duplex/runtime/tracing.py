"""Where traces go: to the app's own tracer provider, or else where the `OTEL_*` variables say.

OpenTelemetry is imported only if there is such a place.
"""

import contextlib
import importlib.metadata
import logging
import os
import queue
import sys
import threading
from typing import TYPE_CHECKING, Any

from duplex.errors import DuplexError
from duplex.system.failures import log_failure

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

MAX_SPANS = 4096  # that wait for a provider; more are dropped
FLUSH_S = 3.0  # a collector that is down must not hold up the exit
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # by protocol
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
WITH_CONTENT, WITHOUT_CONTENT = ("span_only", "span_and_event", "true"), ("", "no_content", "event_only", "false")

log = logging.getLogger("duplex")


class Tracing:
    """Spans are ended on its thread, since an app's provider may export each one as it ends."""

    def __init__(self) -> None:
        self.has_content = False
        self._own: TracerProvider | None = None
        self._ended: queue.SimpleQueue[tuple[Span, int] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._has_dropped = False

    def configure(self) -> None:
        """Reads the variables, and raises if they cannot be obeyed. `close` must follow."""
        if not (self._own or _apps_provider()) and (names := _exporter_names()):
            self._own = _provider_for(names)
        self.has_content = _variable(CONTENT) in WITH_CONTENT
        if (self._own or _apps_provider()) and _variable(CONTENT) not in WITH_CONTENT + WITHOUT_CONTENT:
            raise DuplexError("invalid_option", f"{CONTENT} must be SPAN_ONLY or NO_CONTENT.")

    def tracer(self) -> "Tracer | None":
        """For a new call. An app may set its provider after the engine has started."""
        if not (provider := _apps_provider() or self._own):
            return None
        self._thread = self._thread or self._start_thread()
        return provider.get_tracer("duplex")

    def end(self, span: "Span", at_ns: int) -> None:
        """From any thread. It never waits."""
        if self._ended.qsize() < MAX_SPANS:
            self._ended.put((span, at_ns))
        elif not self._has_dropped:
            self._has_dropped = True
            log.warning("The tracer provider is not keeping up, so spans are being dropped.")

    def close(self) -> None:
        """Once every call and tool has ended. It blocks."""
        if self._thread or self._own:
            thread = self._thread or self._start_thread()
            self._ended.put(None)
            thread.join(FLUSH_S)
            if thread.is_alive():
                log.warning("The last spans were not sent within %g s, and may be lost.", FLUSH_S)

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._run, name="duplex-tracing", daemon=True)
        thread.start()
        return thread

    def _run(self) -> None:
        while ended := self._ended.get():
            try:
                ended[0].end(ended[1])
            except Exception:
                log_failure("The tracer provider failed")
        # A front end's process exits without running an app's `atexit` handlers. Only the SDK has these methods.
        for provider, method in ((self._own, "shutdown"), (_apps_provider(), "force_flush")):
            with contextlib.suppress(AttributeError):
                getattr(provider, method)()


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp(setting: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _apps_provider() -> "TracerProvider | None":
    if not (api := sys.modules.get("opentelemetry.trace")):
        return None
    provider: TracerProvider = api.get_tracer_provider()
    return None if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider) else provider


def _exporter_names() -> list[str]:
    """As the exporters' packages register them. With no variable there is none, though the standard's is `otlp`."""
    chosen = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    if chosen == "none" or _variable("OTEL_SDK_DISABLED") == "true":
        return []
    return [_otlp_exporter() if name.strip() == "otlp" else name.strip() for name in chosen.split(",")]


def _otlp_exporter() -> str:
    protocol, endpoint = _otlp("PROTOCOL") or "http/protobuf", _otlp("ENDPOINT")
    if protocol not in OTLP_EXPORTERS:
        raise DuplexError("invalid_option", "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc.")
    if protocol != "grpc" and endpoint and not endpoint.startswith(("http://", "https://")):
        raise DuplexError("invalid_option", "OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://.")
    return OTLP_EXPORTERS[protocol]


def _provider_for(exporter_names: list[str]) -> "TracerProvider":
    """It is not made the global one. Libraries would then send their spans too, and theirs may quote a caller."""
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = [_exporter_class(name)() for name in exporter_names]
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "duplex"}))
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter))
    except ImportError:
        raise _missing("the tracing extra: pip install '.[tracing]'") from None
    except ValueError as error:
        raise DuplexError("invalid_option", f"An OTEL_ variable is wrong: {error}") from None
    return provider


def _exporter_class(name: str) -> Any:
    for entry in importlib.metadata.entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()
    if name == "otlp_proto_http":
        raise ImportError(name)
    raise _missing(f"an exporter that is not installed: opentelemetry-exporter-{name.replace('_', '-')}")


def _missing(what: str) -> DuplexError:
    message = f"The OTEL_ variables ask for traces, which need {what}. To do without, set OTEL_TRACES_EXPORTER=none."
    return DuplexError("missing_dependency", message)

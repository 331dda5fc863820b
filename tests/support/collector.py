"""A receiver of traces, over OTLP and HTTP."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.chat_server import running_app


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    """It answers nothing while `answering` is clear."""

    def __init__(self):
        self.spans, self.bytes, self.headers, self.answering = [], b"", {}, threading.Event()
        self.answering.set()

    def named(self, name):
        return sorted((span for span in self.spans if span.name == name), key=lambda span: span.start)

    def under(self, parent):
        return sorted((span for span in self.spans if span.parent == parent.id), key=lambda span: span.start)

    async def receive(self, request):
        body, self.headers = await request.body(), request.headers
        self.bytes += body
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    id=span.span_id,
                    parent=span.parent_span_id,
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_values(span.attributes),
                    events=[(each.name, *_values(each.attributes).values()) for each in span.events],
                    resource=_values(batch.resource.attributes),
                )
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        await asyncio.to_thread(self.answering.wait)
        return Response()


@contextlib.contextmanager
def collecting():
    collector = Collector()
    with running_app(Starlette(routes=[Route("/v1/traces", collector.receive, methods=["POST"])])) as port:
        collector.url = f"http://127.0.0.1:{port}"
        try:
            yield collector
        finally:
            collector.answering.set()

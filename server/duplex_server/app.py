"""The routes."""

import contextlib
import os
import statistics
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket

from duplex import DuplexError, Engine
from duplex.scheduler.admission import RETRY_AFTER_S
from duplex.streaming.twilio import PATH as TWILIO_PATH
from duplex_server.access import check_key
from duplex_server.agents import AgentFunction
from duplex_server.gateway import Gateway
from duplex_server.metrics import StatusCollector
from duplex_server.protocols.models import model_list
from duplex_server.routes import pages, sockets, twilio, webrtc
from duplex_server.routes.http import refusal_response
from duplex_server.settings import Settings
from duplex_server.sharing import SharingMiddleware
from duplex_server.status import whole_status


class PublicFiles(StaticFiles):
    """A page's folder is often a project's, with its `.env` and `.git`. Hidden files are not served."""

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        hidden = any(part.startswith(".") and part != ".well-known" for part in PurePath(path).parts)
        return ("", None) if hidden else super().lookup_path(path)


def standalone_app(engine: Engine, settings: Settings, agent: AgentFunction | str | None) -> Starlette:
    """For `Engine.asgi`."""
    gateway = Gateway(engine, settings, agent)

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if gateway.runtime.started else engine:
            await gateway.warm_up()
            yield

    return create_app(gateway, lifespan)


def create_app(gateway: Gateway, lifespan: Any = None) -> Starlette:
    runtime, settings = gateway.runtime, gateway.settings
    socket_routes = sockets.routes(gateway)

    async def health(request: Request) -> Response:
        info, (now, _) = runtime.info, await whole_status(gateway)
        body = {
            "status": "failed" if now.failed else "ok",
            "recovering": list({each.role: 0 for each in now.health if each.recovering}),
            "model": info.name,
            "device": info.device,
            "path": info.path,
            "precision": info.precision,
            "batch_invariant": info.batch_invariant,
            "notice": info.notice,
            "endpointing": runtime.backends.turn_model.capabilities(gateway.transcribes).ends_turns_by,
            "calls": sum(count for key, count in now.tally.items() if key[0] == "calls"),
            "step_ms": round(statistics.median(seconds for _, seconds in now.steps) * 1000, 2) if now.steps else None,
            "batch_size": statistics.median_low(rows for rows, _ in now.steps) if now.steps else None,
        }
        return JSONResponse(body, 503 if now.failed else 200)

    async def ready(request: Request) -> Response:
        """Whether a new call would be admitted, and served promptly."""
        now, _ = await whole_status(gateway)
        roles = {each.role: 0 for each in now.health if each.recovering and (each.essential or not each.hopeless)}
        message = f"Restarting the {' and the '.join(roles)}. Calls are taken, and their replies may be late."
        if error := now.refusal or (DuplexError("recovering", message, RETRY_AFTER_S) if roles else None):
            return refusal_response(error, ready=False)
        return JSONResponse({"ready": True})

    async def models(request: Request) -> Response:
        check_key(request, settings)
        return JSONResponse(model_list(gateway.info, gateway.transcribes, gateway.agent is not None))

    async def metrics(request: Request) -> Response:
        check_key(request, settings)
        return Response(generate_latest(StatusCollector(*await whole_status(gateway))), media_type=CONTENT_TYPE_LATEST)

    async def refused(request: Request, error: Any) -> Response:
        return refusal_response(error)

    async def no_such_socket(socket: WebSocket) -> None:
        message = f"The WebSocket routes are {', '.join([*(route.path for route in socket_routes), TWILIO_PATH])}."
        await socket.send_denial_response(JSONResponse({"code": "not_found", "message": message}, 404))

    return Starlette(
        routes=[
            *socket_routes,
            *twilio.routes(gateway),
            WebSocketRoute("/{path:path}", no_such_socket),
            *(Route(f"/{route.__name__}", route) for route in (health, ready, metrics)),
            Route("/v1/models", models),
            *webrtc.Routes(gateway),
            *pages.routes(gateway),
            *([Mount("/", PublicFiles(directory=settings.page, html=True))] if settings.page else []),
        ],
        middleware=[Middleware(SharingMiddleware, gateway.shares)],
        exception_handlers={DuplexError: refused},
        lifespan=lifespan,
    )

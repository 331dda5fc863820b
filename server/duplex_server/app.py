"""The routes."""

import statistics
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.serving.runtime import Runtime
from duplex.streaming import wire
from duplex_server import chat, realtime
from duplex_server.demo import demo_routes
from duplex_server.native import serve_native


def create_app(runtime: Runtime, demo: Path | None = None) -> Starlette:
    async def native(socket: WebSocket) -> None:
        await serve_native(socket, runtime)

    async def moshi(socket: WebSocket) -> None:
        await chat.serve_chat(socket, runtime)

    async def openai(socket: WebSocket) -> None:
        await realtime.serve_realtime(socket, runtime)

    async def health(request: Request) -> JSONResponse:
        info, steps = runtime.model.info, list(runtime.worker.stats.recent_steps)
        body = {
            "status": "failed" if runtime.failure else "ok",
            "model": info.name,
            "device": info.device,
            "path": info.path,
            "notice": info.notice,
            "calls": len(runtime.worker.calls),
            "step_ms": round(statistics.median(seconds for _, seconds in steps) * 1000, 2) if steps else None,
            "batch_size": statistics.median_low(rows for rows, _ in steps) if steps else None,
        }
        return JSONResponse(body, 503 if runtime.failure else 200)

    async def ready(request: Request) -> JSONResponse:
        error = runtime.failure or runtime.worker.scheduler.refusal(runtime.model.info.modes[0] == "duplex")
        if error:
            return JSONResponse({"ready": False, "code": error.code, "message": error.message}, 503)
        return JSONResponse({"ready": True})

    async def models(request: Request) -> JSONResponse:
        info = runtime.model.info
        model = {"id": info.name, "object": "model", "created": 0, "owned_by": "duplex"}
        return JSONResponse({"object": "list", "data": [{**model, "voices": info.voices, "modes": info.modes}]})

    return Starlette(
        routes=[
            WebSocketRoute(wire.PATH, native),
            WebSocketRoute(chat.PATH, moshi),
            WebSocketRoute(realtime.PATH, openai),
            Route("/health", health),
            Route("/ready", ready),
            Route("/v1/models", models),
            *(demo_routes(demo) if demo else []),
        ]
    )

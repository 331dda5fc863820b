"""The socket's side of a call."""

import base64
import json
import secrets
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.events import AudioEvent
from duplex.serving.local import LocalLink
from duplex.serving.runtime import Runtime
from duplex.streaming import wire
from duplex.streaming.pcm import to_int16
from duplex_server.sockets import MAX_EVENTS, first_to_finish, receive, say_goodbye, send

PATH = "/v1/realtime"


def message(kind: str, **fields: Any) -> str:
    return json.dumps({"type": kind, "event_id": f"event_{secrets.token_hex(8)}", **fields})


def fatal(error: DuplexError) -> str:
    return message("error", error={"type": "invalid_request_error", "code": error.code, "message": error.message})


async def serve_realtime(socket: WebSocket, runtime: Runtime) -> None:
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)

    async def read() -> None:
        while True:
            try:
                audio = base64.b64decode(json.loads(await receive(socket))["audio"])
            except (ValueError, KeyError, TypeError):
                await send(socket, fatal(DuplexError("unknown_event", "Only input_audio_buffer.append is served.")))
            else:
                await link.send(wire.decode_pcm(audio, "s16"))

    async def write() -> None:
        while event := await link.receive():
            if isinstance(event, AudioEvent):
                ids = {"response_id": f"resp_{event.turn_id}", "item_id": f"item_{event.turn_id}"}
                delta = base64.b64encode(to_int16(event.pcm)).decode()
                await send(
                    socket, message("response.output_audio.delta", **ids, output_index=0, content_index=0, delta=delta)
                )

    try:
        link = LocalLink(runtime, {"mode": "turn"}, MAX_EVENTS)
        try:
            await link.open()
            await send(socket, message("session.created", session={"type": "realtime"}))
            await first_to_finish(write(), read())
        finally:
            await link.close()
        await say_goodbye(socket, None)
    except DuplexError as error:
        await say_goodbye(socket, fatal(error), 1013 if error.retry_after else 1008)
    except WebSocketDisconnect:
        pass

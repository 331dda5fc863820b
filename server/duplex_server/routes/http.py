"""What the routes share: a request's body and metadata, and a refusal as a response."""

import asyncio

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse

from duplex.errors import DuplexError
from duplex.system.share import pause

STATUSES = {
    "invalid_message": 400,
    "invalid_option": 400,
    "unauthorized": 401,
    "secret_expired": 401,
    "forbidden_origin": 403,
    "invalid_signature": 403,
    "timeout": 408,
    "too_large": 413,
}
BODY_S = 10.0


def refusal_response(error: DuplexError, **extra: object) -> JSONResponse:
    headers = {"Retry-After": f"{error.retry_after:.0f}"} if error.retry_after else {}
    body = {**extra, "code": error.code, "message": error.message, "retry_after": error.retry_after}
    return JSONResponse(body, STATUSES.get(error.code, 503), headers)


def metadata_of(connection: HTTPConnection) -> dict[str, str]:
    """For protocols that have no place for it: `?metadata.NAME=VALUE` in the URL."""
    query = connection.query_params
    return {name.removeprefix("metadata."): query[name] for name in query if name.startswith("metadata.")}


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_S):
            async for piece in request.stream():
                body += piece
                if len(body) > max_bytes:
                    raise DuplexError("too_large", f"The request's body is over {max_bytes} bytes.")
                await pause()
    except (TimeoutError, ClientDisconnect):
        raise DuplexError("timeout", f"The request's body did not arrive within {BODY_S:g} s.") from None
    return bytes(body)

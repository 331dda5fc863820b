"""HTTP as OpenAI's clients expect it, from a page on another site too."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from duplex.errors import DuplexError
from duplex_server.access import check_origin
from duplex_server.gateway import Gateway
from duplex_server.protocols.realtime.items import error_fields
from duplex_server.routes.http import STATUSES

OWN_STATUSES = STATUSES | {"refused": 403, "not_found": 404, "missing_dependency": 501}


def post_route(gateway: Gateway, path: str, handle: Callable[[Request], Awaitable[Response]]) -> Route:
    """Starlette's CORS middleware would not do: it opens every route, and lets a refused site's request run."""

    async def endpoint(request: Request) -> Response:
        headers = {"Vary": "Origin", "x-duplex-worker": gateway.name}
        try:
            check_origin(request, gateway.settings)
            if origin := request.headers.get("origin"):
                headers["Access-Control-Allow-Origin"] = origin
                headers["Access-Control-Expose-Headers"] = "Location, Retry-After"
            response = _preflight(request) if request.method == "OPTIONS" else await handle(request)
        except DuplexError as error:
            response = refusal(error)
            gateway.count_refusal(error)
        response.headers.update(headers)
        return response

    return Route(path, endpoint, methods=["POST", "OPTIONS"])


def _preflight(request: Request) -> Response:
    headers = {
        "Access-Control-Allow-Methods": "POST",
        "Access-Control-Allow-Headers": request.headers.get("access-control-request-headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=headers)


def refusal(error: DuplexError) -> Response:
    """A 503 lets a load balancer try another worker."""
    fields = error_fields(error)
    status = OWN_STATUSES.get(error.code, 500 if fields["type"] == "server_error" else 400)
    if error.retry_after or error.code.startswith("engine_"):
        return JSONResponse({"error": fields}, 503, {"Retry-After": f"{error.retry_after or 1:.0f}"})
    return JSONResponse({"error": fields}, status)

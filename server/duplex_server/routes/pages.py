"""What a web page needs besides its socket: the JavaScript client, and the reason for a refusal."""

import contextlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from duplex.errors import DuplexError
from duplex.streaming import wire
from duplex_server.access import check_caller, check_origin
from duplex_server.gateway import Gateway
from duplex_server.protocols.native import NativeProtocol
from duplex_server.routes.cors import post_route
from duplex_server.routes.http import refusal_response

PACKAGE = Path(__file__).parents[1]
IN_A_WHEEL, IN_A_CHECKOUT = PACKAGE / "js", PACKAGE.parents[1] / "clients" / "js"


def routes(gateway: Gateway) -> list[Route]:
    modules = {path.name: path for path in (IN_A_WHEEL if IN_A_WHEEL.is_dir() else IN_A_CHECKOUT).glob("*.js")}

    async def module(request: Request) -> Response:
        """A browser asks each time, so that a page cannot mix the files of two versions."""
        if not (path := modules.get(request.path_params["name"])):
            return Response("The JavaScript client is at /v1/js/duplex.js.", 404)
        headers = {"Cache-Control": "no-cache", "Vary": "Origin"}
        with contextlib.suppress(DuplexError):  # the server's own page must load at any address, if only to be refused
            check_origin(request, gateway.settings)
            headers["Access-Control-Allow-Origin"] = request.headers.get("origin", "*")
        return FileResponse(path, media_type="text/javascript", headers=headers)

    async def would_connect(request: Request) -> Response:
        """A browser hides why a socket was refused, so a page asks again. Only a POST always has its origin."""
        try:
            caller = check_caller(request, gateway.settings).caller
            gateway.admit(NativeProtocol(gateway, caller, request.query_params).expected_options())
        except DuplexError as error:
            return refusal_response(error)
        return Response(status_code=204)

    return [Route("/v1/js/{name}", module), post_route(gateway, wire.PATH, would_connect)]

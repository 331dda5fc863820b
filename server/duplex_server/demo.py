"""Serves the demo page from a folder."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles


def demo_routes(folder: Path) -> list[BaseRoute]:
    async def page(request: Request) -> FileResponse:
        return FileResponse(folder / "index.html")

    return [Route("/", page), Mount("/demo", StaticFiles(directory=folder, check_dir=False))]

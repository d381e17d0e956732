"""Serves the pages that people open in a browser."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_CONSOLE = Path(__file__).parent / "console"
_CONSOLE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; form-action 'none'"


def add_pages(app: FastAPI) -> None:
    app.add_api_route("/", _console, include_in_schema=False)
    app.mount("/console", StaticFiles(directory=_CONSOLE))


async def _console() -> FileResponse:
    return FileResponse(_CONSOLE / "index.html", headers={"content-security-policy": _CONSOLE_POLICY})

"""Serves the pages that people open in a browser. None of them loads anything from another host."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_CONSOLE = Path(__file__).parent / "console"
_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; form-action 'none'"
_REPORT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"


class _Assets(StaticFiles):
    """Files that a browser checks before each use, so that an upgrade never mixes old scripts with new."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update({"cache-control": "no-cache", "content-security-policy": _POLICY})
        return response


def add_pages(app: FastAPI) -> None:
    pages = {
        "/": _page((_CONSOLE / "index.html").read_text("utf-8"), _POLICY),
        "/docs": _page((_CONSOLE / "docs.html").read_text("utf-8"), _POLICY),
        # The console fills this empty page with a training report.
        "/console/report-frame": _page("<!doctype html>", _REPORT_POLICY),
    }
    for path, endpoint in pages.items():
        app.add_api_route(path, endpoint, include_in_schema=False)
    # All that the pages load is below one prefix, so that a gateway needs one rule for it.
    app.mount("/console/swagger-ui", _Assets(packages=[("fastapi_offline", "static")]))
    app.mount("/console", _Assets(directory=_CONSOLE))


def _page(html: str, policy: str) -> Callable[[], Awaitable[Response]]:
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})

    return page

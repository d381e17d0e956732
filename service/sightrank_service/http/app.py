"""Assembles one worker's application."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from threading import Thread
from types import FrameType
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sightrank.api import Problem
from sightrank.errors import Invalid, SightrankError
from sightrank.settings import load_settings
from sightrank.storage.workspace import Workspace
from sightrank_service.ads.thumbnails import Thumbnails
from sightrank_service.ads.uploads import MAX_CONCURRENT_UPLOADS
from sightrank_service.feedback.canary.process import CanaryReports
from sightrank_service.http import ads, explain, feedback, models, probes
from sightrank_service.http.bodies import BODIES_BYTES
from sightrank_service.http.gateway import Gateway
from sightrank_service.http.openapi import complete_schema
from sightrank_service.http.pages import add_pages
from sightrank_service.http.shares import Shares
from sightrank_service.http.wire import problem
from sightrank_service.runtime.logs import configure_logging
from sightrank_service.service import Service


def create_app() -> Gateway:
    settings = load_settings()
    configure_logging(settings.log_level)
    Thread(target=_stop_with_parent, daemon=True).start()
    service = Service(Workspace(settings))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        _drop_readiness_on_sigterm(service)
        service.start()
        # Garbage collections that walk the loaded modules, and long turns for other threads, raise the p99.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        sys.setswitchinterval(0.0002)
        sys.setrecursionlimit(2_000)  # whatever a Python client can nest is decoded, and so refused by name
        sys.set_int_max_str_digits(640)  # the least allowed: an integer's cost grows with its digits squared
        yield
        service.stop()

    app = FastAPI(
        title="Sightrank",
        summary="Click-through rates and eCPM ranks, above all for new ads",
        version=version("sightrank"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((SightrankError, HTTPException, RequestValidationError), _refuse),
    )
    app.state.service = service
    app.state.thumbnails = Thumbnails(service.workspace.creatives)
    app.state.canary_reports = CanaryReports()
    app.state.json_bytes = Shares(BODIES_BYTES, "large bodies")
    app.state.upload_bytes = Shares(BODIES_BYTES, "large uploads")
    app.state.uploads = Shares(MAX_CONCURRENT_UPLOADS, "uploads")
    for routes in (explain, ads, feedback, models, probes):
        app.include_router(routes.router)
    app.add_api_route("/v1/score", _only_post, methods=["POST"], include_in_schema=False)
    add_pages(app)
    complete_schema(app)
    return Gateway(service, app, app.state.json_bytes)


async def _only_post() -> None:
    """Never runs, since `Gateway` answers first. It makes the router give other methods a 405."""


async def _refuse(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        body = msgspec.json.encode(Problem(error.detail, None))
        return Response(body, error.status_code, error.headers, "application/json")
    if isinstance(error, RequestValidationError):
        field = str(error.errors()[0]["loc"][-1])
        error = Invalid(f"{field}: {error.errors()[0]['msg']}", field)
    answer = problem(error)
    headers = {name.decode(): value.decode() for name, value in answer.headers}
    return Response(answer.body, answer.status, headers)


def _stop_with_parent() -> None:
    """A worker whose parent was killed drains and exits, or it would hold the port for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _drop_readiness_on_sigterm(service: Service) -> None:
    begin_shutdown = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        service.draining = True
        if callable(begin_shutdown):
            begin_shutdown(number, frame)

    signal.signal(signal.SIGTERM, handle)

"""Runs the service under uvicorn."""

import os
import tempfile
from contextlib import ExitStack

import uvicorn

from sightrank.parallel import usable_cores
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.logs import configure_logging
from sightrank_service.service import check_device

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers' 60 s, or they reuse a closing connection
_SHUTDOWN_SECONDS = 25


def serve(workspace: Workspace, host: str, port: int, workers: int) -> None:
    """Workers read their settings from the environment, so what is decided here is put there."""
    settings = workspace.settings
    check_device(workspace)
    configure_logging(settings.log_level)
    workspace.database.engine.dispose()
    spare_cores = usable_cores() // workers - (settings.role == "all")
    os.environ["SIGHTRANK_ENCODER_THREADS"] = str(settings.encoder_threads or max(spare_cores, 1))
    with ExitStack() as stack:
        if workers > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sightrank-metrics-"))
            os.environ["SIGHTRANK_METRICS_FOLDER"] = folder
        uvicorn.run(
            "sightrank_service.http.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.drain_seconds,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            timeout_worker_healthcheck=30,
        )

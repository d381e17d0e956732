"""Runs the service under uvicorn."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from sightrank.graphs import check_device
from sightrank.parallel import usable_cores
from sightrank.storage.workspace import Workspace
from sightrank_service.http.protocol import HttpProtocol
from sightrank_service.runtime.logs import configure_logging

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers' 60 s, or they reuse a closing connection
_SHUTDOWN_SECONDS = 25


def serve(workspace: Workspace, host: str, port: int, workers: int) -> None:
    """Workers read their settings from the environment, so what is decided here is put there."""
    settings = workspace.settings
    check_device(settings.device)
    configure_logging(settings.log_level)
    workspace.database.engine.dispose()
    spare_cores = usable_cores() // workers - (settings.role == "all")
    os.environ["SIGHTRANK_ENCODER_THREADS"] = str(settings.encoder_threads or max(spare_cores, 1))
    with ExitStack() as stack:
        if workers > 1:
            # In memory by default: the workers map these files, and a full disk would crash them.
            parent = settings.metrics_folder or next(Path("/dev").glob("shm"), None)
            folder = tempfile.TemporaryDirectory(prefix="sightrank-metrics-", dir=parent)
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(folder)
        uvicorn.run(
            "sightrank_service.http.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            http=HttpProtocol,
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

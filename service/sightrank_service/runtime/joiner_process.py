"""Keeps a joiner's process running beside a server."""

import subprocess
import sys
import time
from threading import Thread

import structlog

_RESTART_SECONDS = 1


def start_joiner() -> None:
    """The joiner ends when this process does, since it then finds its standard input closed."""
    Thread(target=_keep_running, daemon=True).start()


def _keep_running() -> None:
    while True:
        command = [sys.executable, "-P", "-m", "sightrank_service.joining"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as joiner:
            status = joiner.wait()
        structlog.get_logger().error("the joiner ended; starting another", status=status)
        time.sleep(_RESTART_SECONDS)

"""Real servers and commands, on free loopback ports."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "sightrank_cli"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    """The path of a program that a test needs. Without it the test is skipped, which fails in CI."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def eventually(condition, seconds=10):
    """Waits for a condition to hold, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def children(process_id):
    lists = Path(f"/proc/{process_id}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(workspace, **settings):
    """Lower-case names are Sightrank's settings, and upper-case ones are passed as they are."""
    named = {
        name if name.isupper() else f"SIGHTRANK_{name.upper()}": str(value)
        for name, value in settings.items()
    }
    return os.environ | {"SIGHTRANK_WORKSPACE": str(workspace)} | named


def run(workspace, *arguments, check=True, **settings):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(workspace, **settings),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def run_json(workspace, *arguments, **settings):
    return json.loads(run(workspace, *arguments, "--json", **settings).stdout)


class Server:
    """`sightrank serve`. `http` is a client that sends the given key."""

    def __init__(self, workspace, key, *arguments, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.client(key)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*COMMAND, "serve", "--port", str(self.port), *map(str, arguments)],
            env=environment(workspace, **({"drain_seconds": 0} | settings)),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=30, trust_env=False)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait(self):
        def answers():
            assert self.process.poll() is None, self.log
            with suppress(httpx.TransportError):
                return self.http.get("/healthz").is_success

        eventually(answers, 90)
        return self

    def score(self, ad_ids, user_id="u1", **body):
        candidates = [{"ad_id": ad_id, "bid": 1} for ad_id in ad_ids]
        response = self.http.post("/v1/score", json={"user_id": user_id, "candidates": candidates} | body)
        assert response.status_code == 200, response.text
        return response.json()

    def pctr(self, ad_id, user_id="u1", **body):
        return self.score([ad_id], user_id, **body)["results"][0]["pctr"]

    def upload(self, ad_id, picture=None, features=None, client=None):
        parts = {"image": ("ad", picture)} if picture is not None else {}
        return (client or self.http).put(
            f"/v1/ads/{ad_id}", files=parts | {"features": (None, json.dumps(features or {}))}
        )

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"sightrank_{name}"
        ]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(15)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


class RedisServer:
    def __init__(self, folder, *arguments):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", "", *arguments]
        self._command = [program("redis-server"), *map(str, options)]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(lambda: listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

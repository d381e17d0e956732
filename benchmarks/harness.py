"""Pinning, servers and timing. A server gets one core, and whatever drives it the other."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support.processes import COMMAND, Server, environment, eventually, free_port, listening

SERVER_CORE, DRIVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


@contextmanager
def pinned(*cores):
    """This thread, and the processes that it starts, keep to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def sightrank(deployment, *arguments, cores=(SERVER_CORE,), **settings):
    with pinned(*cores):
        server = Server(deployment.folder, deployment.key, *arguments, **settings)
    try:
        yield server.wait()
    finally:
        server.stop()


@contextmanager
def peer(module, **variables):
    """Starts a peer's server, and yields its port."""
    port = free_port()
    named = {f"PEER_{name.upper()}": str(value) for name, value in variables.items()}
    command = [
        sys.executable,
        "-m",
        f"benchmarks.peers.{module}",
        "--address",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with pinned(SERVER_CORE):
        process = subprocess.Popen(
            command, env=os.environ | named, stdout=subprocess.DEVNULL, start_new_session=True
        )
    try:
        eventually(lambda: listening(port), 120)
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def http_requests(key, bodies):
    head = f"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    head += "Content-Type: application/json\r\n"
    return [f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in bodies]


_SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for request in io.open(args[1], "rb"):read("*a"):gmatch("[^%z]+") do requests[#requests + 1] = request end
end
function request() turn = turn % #requests + 1; return requests[turn] end
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format("RESULT %f %f %f %d", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, errors.status + errors.read + errors.write))
end
"""


class Throughput(NamedTuple):
    per_second: float
    median_ms: float
    p99_ms: float


def wrk(port, requests, connections=8, seconds=1):
    """Each connection sends its next request as soon as it has an answer. Any error stops the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rotate.lua").write_text(_SCRIPT)
        Path(folder, "requests").write_bytes(b"\0".join(requests))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", "rotate.lua"]
        with pinned(DRIVER_CORE):
            output = subprocess.check_output(
                ["wrk", *options, f"http://127.0.0.1:{port}", "--", "requests"], cwd=folder, text=True
            )
    *figures, errors = re.search(r"RESULT (.*)", output)[1].split()
    assert errors == "0", output
    return Throughput(*map(float, figures))


def interleaved(contenders, rounds=3):
    """Runs each in turn, several times over, since the machine's speed drifts. Gives the medians."""
    results = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds)]
    medians = {}
    for name, first in results[0].items():
        mine = [result[name] for result in results]
        medians[name] = (
            type(first)(*map(median, zip(*mine, strict=True))) if isinstance(first, tuple) else median(mine)
        )
    return medians


def seconds_each(work, repeats=1):
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


class Usage(NamedTuple):
    seconds: float
    peak_bytes: float


def usage(command, folder=".", cores=(SERVER_CORE,)):
    """Runs a whole process, start-up included."""
    with pinned(*cores), tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment(folder), stdout=log, stderr=log)
        peak = 0
        while process.poll() is None:
            peak = max(peak, memory(process.pid).get("VmHWM", 0))
            time.sleep(0.005)
        seconds = time.perf_counter() - started
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    return Usage(seconds, peak)


def command(folder, *arguments):
    return usage([*COMMAND, *arguments], folder)


def memory(pid, file="status"):
    """A process's sizes, in bytes, by the kernel's names for them."""
    try:
        return {
            name: 1024 * int(size)
            for name, size in re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text())
        }
    except OSError:
        return {}

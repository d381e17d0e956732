"""The joiner, on simulated traffic: its speed, its losses at full load, and what the correction costs."""

import json
import os
import random
import signal
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from threading import Event as Flag
from threading import Thread

import msgspec

from benchmarks.harness import (
    DRIVER_CORE,
    SERVER_CORE,
    http_requests,
    pinned,
    sightrank,
    wrk,
)
from benchmarks.pipelining import answers
from benchmarks.workload import bodies
from sightrank.api import Event, EventBatch
from tests.support.processes import children
from tests.support.stores import S3, Postgres, Site

RATE, LOAD_SECONDS, RECORD_BYTES, CLICK_RATE = 2_000, 60, 50_000_000, 0.03
_PAIRS = 60


class _Answer(msgspec.Struct):
    request_id: str


class Traffic:
    """Requests of 100 candidates from ever new users, and the events of some of each one's candidates."""

    def __init__(self, server, key, first_user=0):
        self._server, self._key, self._random, self._sent = server, key, random.Random(first_user), first_user
        self._bodies = bodies(100)
        self._ads = [[each["ad_id"] for each in json.loads(body)["candidates"]] for body in self._bodies]

    def events(self, requests, slots=1):
        numbers, events = range(self._sent, self._sent + requests), []
        self._sent += requests
        sent = [self._bodies[n % len(self._ads)].replace(b':"u', b':"%d-' % n, 1) for n in numbers]
        for number, answer in zip(
            numbers, answers(self._server.port, http_requests(self._key, sent), _Answer), strict=True
        ):
            for position, ad_id in enumerate(
                self._random.sample(sorted({*self._ads[number % len(self._ads)]}), slots)
            ):
                kinds = ("impression", "click")[: 1 + (self._random.random() < CLICK_RATE)]
                events += [Event(kind, answer.request_id, ad_id, position=position) for kind in kinds]
        return events

    def post(self, events):
        for start in range(0, len(events), 1_000):
            body = msgspec.json.encode(EventBatch(events[start : start + 1_000]))
            self._server.http.post("/v1/events", content=body).raise_for_status()


def measure(workloads):
    for stores in ("SQLite and a folder", "PostgreSQL and S3"):
        for slots in (1, 3):
            with _site(workloads, stores, click_window_seconds=2) as site:
                yield f"{stores}: events joined, {slots} a request", _speed(site, slots)
        for kills in (0, 5):
            with _site(workloads, stores, record_max_bytes=RECORD_BYTES) as site:
                yield f"{stores}: {RATE:,} requests/s, {kills} joiners killed", _under_load(site, kills)
    yield "the live correction costs", _correction_cost(workloads)


@contextmanager
def _site(workloads, stores, **settings):
    """The server and its joiner share one core. The driver and any other stores have the second."""
    deployment = workloads.deployment("default").copy("joining")
    with ExitStack() as stack, pinned(DRIVER_CORE):
        site = stack.enter_context(closing(Site(deployment, settings)))
        if "S3" in stores:
            stack.callback((postgres := Postgres()).remove)
            stack.callback((s3 := S3(Path(stack.enter_context(TemporaryDirectory())))).kill)
            os.environ.update(s3.variables)
            site.move_to(database_url=postgres.create(), storage_url="s3://ads/joining")
        with pinned(SERVER_CORE):
            site.start("--role", "score", shed_after_ms=1_000)
        site.servers[0].wait()
        yield site


def is_joined(workspace):
    return not workspace.inbox.backlog(time.time() + 1e9, ["new", "waiting"], 1_000)


def _speed(site, slots, count=240_000):
    traffic = Traffic(site.servers[0], site.shop.key)
    events = [event for _ in range(count // slots // 500) for event in traffic.events(500, slots)]
    time.sleep(2)
    started = time.perf_counter()
    traffic.post(events)
    while not is_joined(site.workspace):
        time.sleep(0.1)  # asking more often would take the stores' core from them
    return f"{len(events) / (time.perf_counter() - started):,.0f}/s"


def _under_load(site, kills):
    server, traffic, shown = site.servers[0], Traffic(site.servers[0], site.shop.key), 0
    started, marks, lags = time.monotonic(), [], []
    for tick in range(5 * LOAD_SECONDS):
        traffic.post(traffic.events(RATE // 5))
        marks.append((shown := shown + RATE // 5, time.monotonic()))
        if kills and tick % (5 * LOAD_SECONDS // kills) == 25:
            os.kill(children(server.process.pid)[0], signal.SIGKILL)
        counted = server.metric("live_impressions") if tick % 2 else 0
        lags += [time.monotonic() - moment for total, moment in marks if total <= counted]
        marks = [mark for mark in marks if mark[0] > counted]
        time.sleep(max(started + (tick + 1) / 5 - time.monotonic(), 0))
    rate, log = shown / (time.monotonic() - started), site.shop.folder / "log"
    rows = json.loads(site.run("events", "build", "--out", log, "--window", "0s", "--json").stdout)["rows"]
    size = sum(file.size for file in site.workspace.impressions.files()) / rows
    kept = f"{rows:,} rows of {shown:,}, {size:.0f} bytes each"
    return f"at {rate:,.0f}/s, {kept}; in the metrics within {max(lags):.1f} s"


def _correction_cost(workloads):
    """Both servers follow one workspace, into which a third takes and joins 2,000 impressions a second."""
    deployment, stop = workloads.deployment("default").copy("joining"), Flag()
    requests, scorer = (
        http_requests(deployment.key, bodies(100)),
        partial(sightrank, deployment, "--role", "score"),
    )
    with (
        scorer(cores=(DRIVER_CORE,), shed_after_ms=1_000) as source,
        scorer(join=False) as on,
        scorer(join=False, live_correction=False) as off,
    ):
        traffic = Traffic(source, deployment.key)
        for _ in range(20):
            traffic.post(traffic.events(500, 20))

        def keep_showing():
            while not stop.wait(0.5):
                traffic.post(traffic.events(50, 20))

        (thread := Thread(target=keep_showing)).start()
        # Each pair is close in time, since the machine's speed drifts by more than the cost.
        ratios = [_cpu_per_request(off, requests) / _cpu_per_request(on, requests) for _ in range(_PAIRS)]
        stop.set()
        thread.join()
    error = 2 * stdev(ratios) / len(ratios) ** 0.5
    return f"{1 - fmean(ratios):.1%} ± {error:.1%} of the scorer's CPU, at 100 candidates"


def _cpu_per_request(server, requests):
    def used():
        return sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
        )

    before, answered = used(), server.metric("candidates_count")
    wrk(server.port, requests)
    return (used() - before) / (server.metric("candidates_count") - answered)

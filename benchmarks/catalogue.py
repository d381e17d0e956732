"""Running a catalogue of 100,000 simulated ads through HTTP: many changes a call, listing and explaining."""

from contextlib import ExitStack, closing, contextmanager
from functools import partial
from threading import Event, Thread

import msgspec
import numpy as np

from benchmarks.arrivals import at_rate
from benchmarks.harness import DRIVER_CORE, SERVER_CORE, http_requests, pinned, seconds_each, sightrank
from benchmarks.workload import AD_FIELDS, ADS, TAGS, TAGS_EACH, bodies
from sightrank.api import AdChange, AdChanges
from sightrank.client import Client
from tests.support.stores import Postgres, Site

CHANGES, CALLS = 1_000, 30


def measure(workloads):
    for database in ("SQLite", "PostgreSQL"):
        with _server(workloads, database) as (server, key), Client(server.url, key) as client:
            for title, change in _kinds_of_change().items():
                yield f"{database}: {title}, {CHANGES:,} a call", f"{_rate(server, change):,.0f} a second"
            seconds = seconds_each(partial(client.list_ads, limit=1_000, after="ad5"), 5)
            yield f"{database}: a page of 1,000 ads", f"{1e3 * seconds:.0f} ms"
    for kind in ("default", "usm"):
        yield from _explaining(workloads.deployment(kind), kind)


@contextmanager
def _server(workloads, database):
    """The server has one core. The driver and PostgreSQL have the second."""
    deployment = workloads.deployment("default").copy("catalogue")
    with ExitStack() as stack, pinned(DRIVER_CORE):
        site = stack.enter_context(closing(Site(deployment)))
        if database == "PostgreSQL":
            stack.callback((postgres := Postgres()).remove)
            site.move_to(database_url=postgres.create())
        with pinned(SERVER_CORE):
            server = site.start()
        yield server.wait(), deployment.key


def _kinds_of_change():
    random = np.random.default_rng(0)

    def tags(*fields):
        return {name: [f"t{tag}" for tag in random.integers(TAGS, size=TAGS_EACH)] for name in fields}

    return {
        "new ads": lambda number: AdChange(f"new{number}", tags(*AD_FIELDS)),
        "patched features": lambda number: AdChange(f"ad{number}", tags(AD_FIELDS[0])),
        "pauses": lambda number: AdChange(f"ad{number}", status="paused"),
    }


def _rate(server, change):
    """One call after another. Each is answered once its ads are committed and can be scored."""
    numbers = np.random.default_rng(1).permutation(ADS)[: CHANGES * CALLS].reshape(CALLS, -1)
    calls = [msgspec.json.encode(AdChanges([*map(change, some)])) for some in numbers]

    def send():
        for body in calls:
            results = server.http.post("/v1/ads", content=body).raise_for_status().json()["results"]
            assert {result["outcome"] for result in results} <= {"created", "updated"}

    return numbers.size / seconds_each(send)


def _explaining(deployment, kind):
    with sightrank(deployment) as server, pinned(DRIVER_CORE):

        def explain(body):
            server.http.post("/v1/explain", content=body).raise_for_status()

        for ads in (10, 200):
            seconds = seconds_each(partial(explain, bodies(ads, count=1)[0]), 5)
            yield f"{kind}: explaining {ads} ads", f"{1e3 * seconds:.0f} ms"

        def keep_explaining():
            while not stop.is_set():
                explain(largest)

        requests, stop = http_requests(deployment.key, bodies(100)), Event()
        idle, largest = at_rate(server.port, requests, 200, 3).p99(), bodies(200, count=1)[0]
        (thread := Thread(target=keep_explaining)).start()
        try:
            busy = at_rate(server.port, requests, 200, 3).p99()
        finally:
            stop.set()
            thread.join()
        yield f"{kind}: scoring during explanations", f"p99 {busy:.2f} ms against {idle:.2f} ms idle"

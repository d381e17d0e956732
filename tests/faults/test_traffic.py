import json
import os
import re
import signal
from contextlib import suppress
from http.client import HTTPConnection

import httpx
import pytest

from sightrank.registry.promotion import promote
from tests.support.processes import eventually, listening
from tests.support.stores import frozen
from tests.support.traffic import same


def connect(server):
    """A connection that a worker has already accepted."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("GET", "/healthz")
    connection.getresponse().read()
    return connection


def test_a_flood_is_partly_refused_and_the_server_recovers(standalone):
    server, headers = standalone.serve(), {"Authorization": f"Bearer {standalone.shop.key}"}
    candidates = [{"ad_id": "ad1", "bid": 1, "features": {"snippet": "cheap fast"}}] * 500
    body = json.dumps({"user_id": "u1", "candidates": candidates, "top_k": 1})
    expected = server.http.post("/v1/score", content=body).json()["results"][0]["pctr"]
    connections = [connect(server) for _ in range(600)]
    with frozen(server.process.pid):  # so that they all arrive at once, however slow this client is
        for connection in connections:
            connection.request("POST", "/v1/score", body, headers)

    responses = [connection.getresponse() for connection in connections]
    assert {response.status for response in responses} == {200, 503}
    for response in responses:
        answer = json.load(response)
        if response.status == 200:
            assert answer["results"][0]["pctr"] == same(expected)
        else:
            assert (response.headers["Retry-After"], "overloaded" in answer["error"]) == ("1", True)
    assert server.metric("shed_requests_total") == sum(response.status == 503 for response in responses)
    for connection in connections:
        connection.request("POST", "/v1/score", body, headers)
        assert connection.getresponse().status == 200
        connection.close()


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drops_readiness_and_finishes_requests_in_flight(standalone, workers):
    server = standalone.serve("--workers", workers, drain_seconds=3)
    eventually(lambda: server.metric("ready_workers") == workers, 60)
    body = json.dumps({"candidates": [{"ad_id": "ad1", "bid": 1}]}).encode()
    in_flight = connect(server)
    headers = {"Authorization": f"Bearer {standalone.shop.key}", "Content-Length": len(body)}
    in_flight.request("POST", "/v1/score", body[:10], headers)

    def draining():
        with suppress(httpx.TransportError):
            return server.http.get("/readyz").status_code == 503

    server.process.terminate()
    eventually(draining)
    eventually(lambda: "Shutting down" in server.log)
    in_flight.send(body[10:])
    answer = json.load(in_flight.getresponse())
    assert answer["results"][0]["ad_id"] == "ad1"
    assert server.process.wait(60) in (0, -signal.SIGTERM)
    assert not listening(server.port)
    assert list(standalone.shop.folder.glob(f"requests/*/{answer['request_id'].partition('-')[0]}"))


def test_a_server_whose_threads_wait_on_a_hung_database_still_stops(cluster, postgres):
    server = cluster.serve()
    with postgres.hung():
        assert server.http.get("/v1/ads/ad1").status_code == 503
        server.process.terminate()
        assert server.process.wait(60) in (0, -signal.SIGTERM)


def test_a_dead_workers_gauges_and_a_retired_models_go_and_its_counts_stay(standalone):
    server, shop = standalone.serve("--workers", 2), standalone.shop
    server.http.headers["Connection"] = "close"
    eventually(lambda: server.metric("model_workers", model=shop.live) == 2, 60)
    for _ in range(30):
        server.score(["ad1"])
    promote(standalone.workspace, shop.other)
    eventually(lambda: server.metric("model_workers", model=shop.other) == 2, 60)
    assert not re.search(rf"^sightrank_model_.*{shop.live}", server.http.get("/metrics").text, re.MULTILINE)

    def workers():
        return {int(path.stem.rpartition("_")[2]) for path in shop.folder.parent.glob("*/counter_*.db")}

    os.kill(min(workers()), signal.SIGKILL)
    eventually(lambda: len(workers()) == 3, 60)
    eventually(lambda: all(server.metric("ready_workers") == 2 for _ in range(20)), 60)
    assert server.metric("candidates_sum") == 30

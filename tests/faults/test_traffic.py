import json
import signal
from contextlib import suppress
from http.client import HTTPConnection

import httpx
import pytest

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

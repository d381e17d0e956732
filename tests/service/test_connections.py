"""Clients that offer HTTP/2, stall, or break off. They speak to real servers over bare sockets."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack, suppress
from threading import Thread

import pytest
import uvicorn
from starlette.responses import Response

from sightrank.errors import Unavailable
from sightrank.storage.keys import Key
from sightrank_service.http.protocol import HttpProtocol
from sightrank_service.http.shares import Shares
from tests.support.processes import eventually, free_port, listening, program

OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
FORM_TYPE = "Content-Type: multipart/form-data; boundary=b\r\n"
FORM = b'--b\r\nContent-Disposition: form-data; name="features"\r\n\r\n{"topic": "sport"}\r\n--b--\r\n'
SCORE = b'{"user_id": "u1", "candidates": [{"ad_id": "ad1", "bid": 1}]}'


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def head(start, key, headers):
    return f"{start} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {key}\r\n{headers}\r\n".encode()


def until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def test_curl_offering_http2_uploads_and_scores(server, shared_shop):
    def curl(path, *arguments):
        command = [program("curl"), "-s", "--http2", "--noproxy", "*", server.url + path, *arguments]
        return json.loads(
            subprocess.check_output([*command, "-H", f"Authorization: Bearer {shared_shop.key}"])
        )

    record = curl("/v1/ads/from-curl", "-X", "PUT", "-F", 'features={"topic": "food"}')
    assert record["features"] == {"topic": "food"}
    assert curl("/v1/score", "-d", SCORE)["results"][0]["pctr"] == server.pctr("ad1")


@pytest.mark.parametrize("step", [1, 100, 10_000])
def test_offers_to_upgrade_keep_their_bodies_however_they_are_framed(server, shared_shop, step):
    key, length = shared_shop.key, f"Content-Length: {len(SCORE)}\r\n"
    sent = head("POST /v1/score", key, OFFER + length) + SCORE + head("GET /v1/models", key, OFFER)
    sent += head("POST /v1/score", key, f"{OFFER}Transfer-Encoding: chunked\r\n")
    sent += b"%x\r\n%s\r\n0\r\n\r\n" % (len(SCORE), SCORE)
    sent += head("POST /v1/score", key, f"{OFFER}{length}Connection: close\r\n") + SCORE
    with connect(server.port) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), step):
            connection.sendall(sent[start : start + step])
        answers = until_closed(connection)
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200"] * 4
    assert [*map(float, re.findall(rb'"pctr":([^,]+)', answers))] == [server.pctr("ad1")] * 3


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("multipart/form-data; boundary=b", b""),
        ("multipart/form-data; boundary=b", FORM.removesuffix(b"b--\r\n")),
        ("multipart/form-data; boundary=b", FORM.replace(b"}\r\n", b"}\n")),
        ("multipart/form-data; boundary=other", FORM),
        ("multipart/form-data-2; boundary=b", FORM),
    ],
    ids=["dropped", "cut at a boundary", "bare line feed", "another boundary", "another type"],
)
def test_a_form_that_is_not_whole_leaves_the_ad_alone(server, kind, body):
    before = server.upload("whole", features={"topic": "food"}).json()
    assert server.http.put("/v1/ads/whole", content=body, headers={"content-type": kind}).status_code == 400
    assert server.http.get("/v1/ads/whole").json() == before


@pytest.mark.parametrize("framing", ["Content-Length: 90\r\n", "Transfer-Encoding: chunked\r\n"])
def test_an_upload_that_breaks_off_before_its_body_leaves_the_ad_alone(server, shared_shop, framing):
    before = server.upload("broken-off", features={"topic": "food"}).json()
    refused = server.metric("requests_total", status="400")
    with connect(server.port) as connection:
        connection.sendall(head("PUT /v1/ads/broken-off", shared_shop.key, OFFER + framing))
    eventually(lambda: server.metric("requests_total", status="400") > refused)
    assert server.http.get("/v1/ads/broken-off").json() == before


def test_stalled_uploads_block_nobody(server, shared_shop):
    key = shared_shop.workspace().keys.create("upload", "stalling")[1]
    headers = f"{FORM_TYPE}Content-Length: 1000\r\nExpect: 100-continue\r\n"
    with ExitStack() as stack:
        for number in range(150):
            connection = stack.enter_context(connect(server.port))
            connection.sendall(head(f"PUT /v1/ads/stalled-{number}", key, headers))
            connection.recv(100)  # the server is waiting for the body
        assert server.upload("not-stalled").status_code == 200


def test_one_advertiser_takes_half_at_most_and_returns_it():
    shares = Shares(100, "uploads")
    first, second, rival = (Key(name, "upload", name[0], 0, False) for name in ("a1", "a2", "b1"))
    with shares.holding(first) as take, shares.holding(second) as take_more, shares.holding(rival) as other:
        take(50)
        with pytest.raises(Unavailable, match="too many uploads"):
            take_more(1)
        other(25)
    with shares.holding(second) as take:
        take(50)


def test_endless_headers_are_refused(server):
    with connect(server.port) as connection:
        with suppress(ConnectionError):
            connection.sendall(b"GET /healthz HTTP/1.1\r\nConnection: close\r\nLong: " + b"a" * (1 << 20))
        assert until_closed(connection).startswith(b"HTTP/1.1 400")


@pytest.fixture(scope="module")
def impatient():
    """The protocol with a short keep-alive time, before an application that gives large answers."""
    settings = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 1}
    config = uvicorn.Config(Response(bytes(1 << 20)), port=free_port(), http=HttpProtocol, **settings)
    running = uvicorn.Server(config)
    (thread := Thread(target=running.run)).start()
    eventually(lambda: running.started)
    yield running
    running.should_exit = True
    thread.join()


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nHo", b"GET / HTTP/1.1\r\n\r\nGET", b"GET / HTTP/1.1\r\n\r\n" * 50],
    ids=["nothing", "half a header", "half a second request", "requests whose answers are never read"],
)
def test_a_connection_that_stalls_is_closed(impatient, sent):
    with connect(impatient.config.port) as connection:
        connection.sendall(sent)
        eventually(lambda: impatient.server_state.connections)
        eventually(lambda: not impatient.server_state.connections, 20)


def test_workers_exit_when_their_parent_is_killed(shop, serve):
    server = serve(shop, "--workers", 2)
    server.process.kill()
    eventually(lambda: not listening(server.port), 60)

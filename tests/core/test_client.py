import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sightrank import errors
from sightrank.api import Candidate, Event
from sightrank.client import Client
from tests.support.processes import free_port
from tests.support.shop import shop_world

PICTURE = shop_world().ads[0].picture()
HEALTHY = (200, {}, {"ready": True, "model": None, "device": None})
RANKED = (200, {}, {"request_id": "r", "model": "m", "unknown_ads": [], "deleted_ads": [], "results": []})
BUSY = (503, {"Retry-After": "1"}, {"error": "busy", "field": None})


@pytest.fixture
def client(server, shared_shop):
    with Client(server.url, shared_shop.key, score_timeout=30) as client:
        yield client


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr("sightrank.client.sleep", (taken := []).append)
    return taken


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn: a status with headers and a body, `drop` or `stall`."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.paths.append(self.path)
        if (answer := self.server.answers.pop(0)) in ("drop", "stall"):
            time.sleep(0.5 if answer == "stall" else 0)
            return
        self.send_response(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer[2]).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_ranks_are_those_of_the_raw_route(client, server):
    bids = [Candidate("ad1", np.float32(1)), Candidate("ad2", 1), Candidate("nobody", 1e6, "cpm")]
    answer = client.score(bids, user_id="u1", features={"age": np.int64(30)}, top_k=3, floor_cpm=0)
    expected = server.score(["ad1", "ad2"], features={"age": 30})["results"]
    assert [result.ad_id for result in answer.results] == ["nobody", *(row["ad_id"] for row in expected)]
    assert [result.pctr for result in answer.results[1:]] == pytest.approx([row["pctr"] for row in expected])
    assert answer.unknown_ads == ["nobody"]


def test_an_ad_is_uploaded_read_compared_and_deleted(client, tmp_path):
    (path := tmp_path / "ad.png").write_bytes(PICTURE)
    record = client.put_ad("client-ad", path, {"price": 3})
    assert record == client.get_ad("client-ad")
    assert (record.visual_ids, record.features) == (client.get_ad("ad0").visual_ids, {"price": 3})
    assert client.similar_ads("client-ad", limit=1)[0].ad_id == "ad0"
    assert client.thumbnail("client-ad").startswith(b"\xff\xd8")
    client.delete_ad("client-ad")
    with pytest.raises(errors.NotFound):
        client.get_ad("client-ad")


@pytest.mark.parametrize("name", ["a/b", "..", ".", "../models", "50%", "%2F", "a b?c#d", "東京", 98765])
def test_any_id_reaches_the_server_as_it_is(client, name):
    assert client.put_ad(name).ad_id == client.get_ad(name).ad_id == str(name)
    assert client.put_user(name, {"age": 20}) == client.get_user(name)
    assert client.get_user(name).user_id == str(name)
    client.delete_ad(name)


def test_users_events_models_and_health(client, shared_shop):
    client.put_user("client-user", {"age": 41})
    request = client.score([Candidate("ad1", 1)], user_id="client-user").request_id
    assert client.post_events([Event("impression", request, "ad1"), Event("click", request, "ad1")]) == 2
    client.delete_user("client-user")
    with pytest.raises(errors.NotFound):
        client.get_user("client-user")
    assert client.models().live.id == client.health().model == shared_shop.live
    assert "sightrank_" in client.metrics()


def test_a_refusal_raises_its_own_class_with_the_field(client, server, shared_shop):
    with pytest.raises(errors.Invalid) as refusal:
        client.score([Candidate("ad1", -1)])
    assert refusal.value.field == "candidates[0].bid"
    with pytest.raises(errors.UnsupportedPicture):
        client.put_ad("client-svg", b"<svg/>")
    with Client(server.url, "wrong") as stranger, pytest.raises(errors.Unauthorized):
        stranger.models()
    with Client(server.url, shared_shop.workspace().keys.create("score")[1] + "\n") as scorer:
        assert scorer.models()
        with pytest.raises(errors.Forbidden):
            scorer.get_ad("ad1")


def test_retries_wait_as_long_as_the_server_asks(scripted, pauses):
    scripted.answers = ["drop", BUSY, (502, {}, "Bad gateway"), HEALTHY]
    assert Client(scripted.url, "key").health().ready
    assert 0.1 <= pauses[0] <= 0.2 and 1.2 <= pauses[1] <= 1.4 and 0.4 <= pauses[2] <= 0.8


@pytest.mark.parametrize(
    ("answer", "attempts", "error"),
    [
        (BUSY, 3, errors.Unavailable),
        ((429, {"Retry-After": "3600"}, BUSY[2]), 1, errors.RateLimited),
        ((409, {}, BUSY[2]), 1, errors.Conflict),
        ((302, {"Location": "/elsewhere"}, ""), 1, errors.SightrankError),
        ((200, {}, "another service"), 1, errors.SightrankError),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(scripted, pauses, answer, attempts, error):
    scripted.answers = [answer] * 5
    with pytest.raises(errors.SightrankError) as raised:
        Client(scripted.url, "key", retries=2).health()
    assert (type(raised.value), len(scripted.paths)) == (error, attempts)


@pytest.mark.parametrize("first", [BUSY, "stall"])
def test_scoring_never_waits_to_try_again(scripted, pauses, first):
    scripted.answers = [first, RANKED]
    with pytest.raises(errors.Unavailable):
        Client(scripted.url, "key", score_timeout=0.1).score([])
    assert (scripted.answers, pauses) == ([RANKED], [])


def test_scoring_replaces_a_closed_connection_at_once(scripted, pauses):
    scripted.answers = ["drop", RANKED]
    assert Client(scripted.url + "/behind/a/gateway", "key").score([]).model == "m"
    assert (scripted.paths, pauses) == (["/behind/a/gateway/v1/score"] * 2, [])


def test_a_loopback_server_is_not_reached_through_the_environments_proxy(scripted, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    scripted.answers = [HEALTHY]
    assert Client(scripted.url, "key", retries=0).health().ready


def test_mistakes_are_named_before_anything_is_sent(scripted):
    with pytest.raises(errors.Invalid, match="not a URL"):
        Client("127.0.0.1:8000", "key")
    with pytest.raises(errors.Invalid, match="the key is not"):
        Client(scripted.url, "")
    with pytest.raises(errors.Invalid, match="ad_id is empty"):
        Client(scripted.url, "key").get_ad("")
    assert not scripted.paths


def test_importing_the_client_loads_nothing_heavy():
    code = (
        "import sys, sightrank.client; print({'numpy', 'pydantic', 'duckdb', 'sqlalchemy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

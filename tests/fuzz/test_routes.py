"""No request gets a 500 or hangs. Unlike the OpenAPI schema's fuzzer, these know the shop's features."""

import json
import socket
from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.mutation import json_values, mutated, scalars
from tests.support.processes import Server
from tests.support.shop import CANDIDATE_FEATURES, REQUEST_FEATURES, shop_world

thorough = settings(max_examples=300)
ids = st.text(min_size=1, max_size=8).map(lambda text: quote(f"x{text}", safe=""))
PICTURE = shop_world().ads[0].picture()
FORM = b'--b\r\nContent-Disposition: form-data; name="features"\r\n\r\n{"topic": "food"}\r\n'
FORM += b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


def features(names):
    return st.dictionaries(st.sampled_from(names), scalars | json_values, max_size=3)


ad_features = features(["topic", "price", "labels", "title", "slogan", "description"])
statuses = st.sampled_from(["active", "paused"]) | scalars
patches = st.fixed_dictionaries({}, optional={"features": ad_features | json_values, "status": statuses})
ad_changes = st.builds(lambda patch, ad_id: patch | {"ad_id": ad_id}, patches, scalars) | json_values


@pytest.fixture(scope="module")
def fuzzed_shop(trained_shop, tmp_path_factory):
    return trained_shop.copy(tmp_path_factory.mktemp("fuzzed") / "shop")


@pytest.fixture(scope="module")
def server(fuzzed_shop):
    """A server of its own, which must have logged no crash, and must still score."""
    running = Server(fuzzed_shop.folder, fuzzed_shop.key, uploads_per_second=10_000)
    try:
        yield running.wait()
        assert 0 < running.pctr("ad1") < 1
        assert "Traceback" not in running.log, running.log[-3000:]
    finally:
        running.stop()


def send(server, method, path, body=None):
    return checked(server.http.request(method, path, content=None if body is None else json.dumps(body)))


def checked(response):
    assert response.status_code < 500, response.text
    assert response.is_success or response.json()["error"]
    return response


def assert_scores(response):
    assert all(0 <= result["pctr"] <= 1 for result in response.json().get("results", []))


@thorough
@given(features(REQUEST_FEATURES), st.lists(features(CANDIDATE_FEATURES), max_size=2), scalars, scalars)
def test_any_values_in_a_scoring_request(server, request_features, candidates, ad_id, user_id):
    candidates = [{"ad_id": ad_id or "ad1", "bid": 1, "features": each} for each in [{}, *candidates]]
    for user in ("u1", user_id):
        body = {"user_id": user, "features": request_features, "candidates": candidates}
        assert_scores(scored := send(server, "POST", "/v1/score", body))
        assert send(server, "POST", "/v1/explain", body).status_code == scored.status_code
        candidates = [candidate | {"ad_id": "ad1"} for candidate in candidates]


@thorough
@given(ids, features(REQUEST_FEATURES))
def test_any_profile_that_is_accepted_can_be_scored(server, user_id, profile):
    if (stored := send(server, "PUT", f"/v1/users/{user_id}", {"features": profile})).is_success:
        assert 0 <= server.pctr("ad1", stored.json()["user_id"]) <= 1
    send(server, "GET", f"/v1/users/{user_id}")


@thorough
@given(ids, ad_features)
def test_any_ad_that_is_accepted_can_be_scored(server, ad_id, ad_features):
    if (stored := checked(server.upload(ad_id, features=ad_features))).is_success:
        assert server.score([stored.json()["ad_id"]])["unknown_ads"] == []
    for route in ("", "/similar", "/thumbnail"):
        send(server, "GET", f"/v1/ads/{ad_id}{route}")


@thorough
@given(patches)
def test_any_patch_that_is_accepted_can_be_explained(server, patch):
    if (stored := send(server, "PATCH", "/v1/ads/ad2", patch)).is_success:
        answer = send(server, "POST", "/v1/explain", {"candidates": [{"ad_id": "ad2", "bid": 1}]}).json()
        assert len(answer["results"]) == (stored.json()["status"] == "active")


@thorough
@given(st.lists(ad_changes, max_size=4))
def test_any_changes_get_a_result_each(server, changes):
    if (answer := send(server, "POST", "/v1/ads", {"ads": changes})).is_success:
        assert len(results := answer.json()["results"]) == len(changes)
        assert server.score([each["ad_id"] for each in results if "error" not in each])["unknown_ads"] == []


@thorough
@given(st.dictionaries(st.sampled_from(["limit", "after", "status", "advertiser"]), st.text(max_size=4)), ids)
def test_any_query_for_ads_or_a_report(server, query, model_id):
    checked(server.http.get("/v1/ads", params=query))
    assert checked(server.http.get(f"/v1/models/{model_id}/report")).status_code == 404


@thorough
@given(
    st.sampled_from(["click", "impression"]),
    st.dictionaries(
        st.sampled_from(["request_id", "ad_id", "user_id", "time", "position", "charge"]), scalars, max_size=2
    ),
)
def test_any_values_in_an_event(server, kind, values):
    event = {"type": kind, "request_id": server.score(["ad1"])["request_id"], "ad_id": "ad1"} | values
    send(server, "POST", "/v1/events", {"events": [event]})


@thorough
@given(
    mutated(b"multipart/form-data; boundary=b").filter(
        lambda kind: kind.isascii() and kind.decode().isprintable()
    )
    | st.sampled_from([b"multipart/form-data; boundary=b", b"application/x-www-form-urlencoded"]),
    mutated(FORM, b"features=%7B%7D&image="),
)
def test_any_damaged_form(server, kind, start):
    body = start + PICTURE + b"\r\n--b--\r\n"
    for path in ("/v1/ads/damaged", "/v1/ads/damaged/image"):
        checked(server.http.put(path, content=body, headers={"content-type": kind.strip()}))


@thorough
@given(
    mutated(
        b'POST /v1/score HTTP/1.1\r\nKEY\r\nContent-Length: 18\r\n\r\n{"candidates": []}',
        b"PUT /v1/ads/x%2F HTTP/1.1\r\nKEY\r\nConnection: upgrade\r\nUpgrade: h2c\r\n"
        b"Transfer-Encoding: chunked\r\n"
        b"Content-Type: application/x-www-form-urlencoded\r\n\r\nb\r\nfeatures={}\r\n0\r\nTrailer: 1\r\n\r\n",
        b"GET /v1/ads/ad1/similar?limit=3 HTTP/1.1\r\nKEY\r\n\r\nCONNECT / HTTP/1.1\r\n\r\n",
        b"GET /console/api.js HTTP/1.0\r\nRange: bytes=0-5\r\n"
        b"If-Modified-Since: Mon, 01 Jan 2024 00:00:00 GMT\r\n\r\n",
    )
)
def test_any_damaged_request(server, fuzzed_shop, request_bytes):
    """A request that still looks unfinished is waited for, so this client hangs up after a moment."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(request_bytes.replace(b"KEY", f"Authorization: Bearer {fuzzed_shop.key}".encode()))
        connection.settimeout(0.02)
        with suppress(TimeoutError, ConnectionError):
            assert not connection.recv(1 << 16).startswith(b"HTTP/1.1 5")
    assert server.http.get("/healthz").is_success

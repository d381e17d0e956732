import hashlib
import socket
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sightrank.limits import MAX_PICTURE_BYTES
from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from tests.support.processes import Server, run
from tests.support.shop import shop_world

WORLD = shop_world()
RED, BLUE = (WORLD.add_ad(colour).picture() for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def with_key(server, shared_shop):
    keys = shared_shop.workspace().keys
    return lambda scope, advertiser=None: server.client(keys.create(scope, advertiser)[1])


def test_an_upload_gives_the_visual_ids_that_training_gave_that_picture(server):
    trained = server.http.get("/v1/ads/ad3").json()
    uploaded = server.upload("copy", WORLD.ads[3].picture(), trained["features"]).json()
    assert len(trained["visual_ids"]) == 5
    assert uploaded == trained | {"ad_id": "copy"} == server.http.get("/v1/ads/copy").json()
    assert uploaded["image_sha256"] == hashlib.sha256(WORLD.ads[3].picture()).hexdigest()


def test_a_new_ad_is_ranked_at_once_by_what_it_looks_like(server):
    server.upload("new-red", RED), server.upload("new-blue", BLUE)
    leaning = WORLD.colour_tastes[:, 0] - WORLD.colour_tastes[:, 3]
    for user, favourite in ((leaning.argmax(), "new-red"), (leaning.argmin(), "new-blue")):
        assert server.score(["new-red", "new-blue"], f"u{user}")["results"][0]["ad_id"] == favourite


def test_a_picture_seen_before_skips_the_encoder(server):
    picture = WORLD.add_ad().picture()
    server.upload("first", picture)
    before = server.metric("encoding_lookups_total", source="encoder")
    assert server.upload("second", picture).is_success
    assert server.metric("encoding_lookups_total", source="encoder") == before


def test_a_put_replaces_the_whole_ad(server):
    server.upload("changing", RED, {"topic": "food"})
    blank = {"ad_id": "changing", "visual_ids": None, "codebook": None, "image_sha256": None, "features": {}}
    blank |= {"status": "active", "advertiser": None, "impressions": 0, "clicks": 0, "correction": 1}
    assert server.http.put("/v1/ads/changing").json() == blank == server.http.get("/v1/ads/changing").json()


def test_a_replaced_creative_starts_as_a_new_ad_until_the_old_one_returns(shop, serve):
    server = serve(shop)
    features, own = server.http.get("/v1/ads/ad1").json()["features"], shop_world().ads[1].picture()

    def gap_to_a_new_twin(picture):
        for ad_id in ("ad1", "twin"):
            server.upload(ad_id, picture, features)
        first, second = server.score(["ad1", "twin"])["results"]
        return first["pctr"] - second["pctr"]

    assert gap_to_a_new_twin(RED) == 0 < gap_to_a_new_twin(own)


@pytest.mark.parametrize(
    "ad_id", ["a/b", "../../escape", "x/similar", "50% off?", "広告", "=1+1", "'; DROP TABLE ads;--"]
)
def test_any_id_is_only_text(server, ad_id):
    assert server.upload(quote(ad_id, safe=""), RED).json()["ad_id"] == ad_id
    assert server.score([ad_id])["unknown_ads"] == []
    assert server.http.delete(f"/v1/ads/{quote(ad_id, safe='')}").json() == {"deleted": ad_id}


def test_an_id_that_a_log_would_read_as_another_is_refused(server):
    assert server.upload("ad1%20").status_code == 422


FORM = {"content-type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("request_parts", "status", "named"),
    [
        ({"files": {"image": RED[: len(RED) // 2]}}, 400, "image"),
        ({"files": {"image": b"<svg xmlns='http://www.w3.org/2000/svg'/>"}}, 415, "JPEG"),
        ({"files": {"image": bytes(MAX_PICTURE_BYTES + (1 << 20))}}, 413, "bytes"),
        ({"files": {"picture": RED}}, 422, "picture"),
        ({"files": {"image": (None, "ad.jpg")}}, 422, "must be a file"),
        ({"files": {"image": RED, "features": (None, "{")}}, 400, "features"),
        ({"files": {"image": RED, "features": (None, '{"topik": "food"}')}}, 422, "did you mean 'topic'"),
        ({"files": {"image": RED, "features": (None, '{"price": "dear"}')}}, 422, "features.price"),
        ({"json": {"features": {}}}, 400, "multipart"),
        (
            {
                "headers": FORM,
                "content": b'--b\r\nContent-Disposition: form-data; name="features"\r\n\r\n{"to',
            },
            400,
            "cut short",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_names_its_cause_and_changes_nothing(server, shared_shop, request_parts, status, named):
    before, files = (
        server.upload("steady", BLUE, {"topic": "food"}).json(),
        set(shared_shop.folder.glob("creatives/*/*")),
    )
    response = server.http.put("/v1/ads/steady", **request_parts)
    assert (response.status_code, named in response.text) == (status, True), response.text
    assert server.http.get("/v1/ads/steady").json() == before
    assert set(shared_shop.folder.glob("creatives/*/*")) == files


def test_every_ordinary_picture_uploads(server, real_data):
    pictures = [path for path in (real_data / "images").glob("*/*") if not path.name.startswith("LICENSE")]
    assert len(pictures) > 50
    assert [
        path.name
        for path in pictures
        if not server.upload("sample", path.read_bytes()).json().get("visual_ids")
    ] == []


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("xyz"), st.sampled_from([None, "food", "sport"])), max_size=8))
def test_the_scorer_follows_any_sequence_of_changes(server, changes):
    for topic in ("food", "sport"):
        server.upload(f"model-{topic}", features={"topic": topic})
    state = {}
    for ad_id, topic in changes:
        state[ad_id] = topic
        server.upload(ad_id, features={"topic": topic})
        if topic is None:
            server.http.delete(f"/v1/ads/{ad_id}")
        answer = server.score(list(state))
        assert answer["deleted_ads"] == [name for name, value in state.items() if value is None]
        expected = {
            name: pytest.approx(server.pctr(f"model-{value}"), abs=1e-6)
            for name, value in state.items()
            if value
        }
        assert {result["ad_id"]: result["pctr"] for result in answer["results"]} == expected


def test_an_advertiser_never_reaches_anothers_ad(server, with_key):
    acme, rival = with_key("upload", "acme"), with_key("upload", "rival")
    record = server.upload("acme-1", RED, client=acme).json()
    for path in ("acme-1", "acme-1/similar", "acme-1/thumbnail", "ad1"):
        assert rival.get(f"/v1/ads/{path}").status_code == 404
    assert rival.delete("/v1/ads/acme-1").status_code == 404
    assert server.upload("acme-1", BLUE, client=rival).status_code == 403
    assert server.upload("ad1", BLUE, client=rival).status_code == 403
    assert acme.get("/v1/ads/acme-1").json() == record
    assert acme.delete("/v1/ads/acme-1").is_success
    assert server.upload("acme-1", client=rival).status_code == 403
    assert server.upload("acme-1").is_success and acme.get("/v1/ads/acme-1").is_success


def test_look_alikes_are_nearest_first_and_within_what_the_key_may_see(server, with_key):
    own = with_key("upload", "lonely")
    for ad_id in ("lonely-1", "lonely-2"):
        server.upload(ad_id, RED, client=own)
    assert [ad["ad_id"] for ad in own.get("/v1/ads/lonely-1/similar").json()["similar"]] == ["lonely-2"]
    found = server.http.get("/v1/ads/lonely-1/similar?limit=20").json()["similar"]
    similarities = [ad["similarity"] for ad in found]
    assert similarities == sorted(similarities, reverse=True)
    assert (
        next(
            ad
            for ad in WORLD.ads
            for other in found
            if other["ad_id"] == ad.ad_id and other["similarity"] > 0.8
        ).colour
        == "red"
    )


ROUTES = [("POST", "/v1/score", "score"), ("POST", "/v1/events", "score"), ("GET", "/v1/users/u1", "score")]
ROUTES += [("GET", "/v1/models", "score"), ("PUT", "/v1/ads/x", "upload"), ("DELETE", "/v1/ads/x", "upload")]
ROUTES += [("POST", "/v1/explain", "score"), ("GET", "/v1/ads", "upload"), ("POST", "/v1/ads", "upload")]
ROUTES += [("PATCH", "/v1/ads/x", "upload"), ("PUT", "/v1/ads/x/image", "upload")]
ROUTES += [("GET", f"/v1/models/{path}", "score") for path in ("stored", "canary", "live/report")]


@pytest.mark.parametrize(("method", "path", "scope"), ROUTES)
def test_every_route_needs_a_key_of_its_scope(server, with_key, method, path, scope):
    assert server.client(None).request(method, path).status_code == 401
    assert server.client("sr_0_wrong").request(method, path).status_code == 401
    assert with_key({"score": "upload", "upload": "score"}[scope]).request(method, path).status_code == 403
    assert with_key(scope).request(method, path).status_code not in (401, 403)


@pytest.mark.parametrize(
    "path", ["/%761/models", "//v1/models", "/v1/%6dodels", "/v1//models", "/console/../v1/models"]
)
def test_no_spelling_of_a_path_avoids_the_key(server, path):
    assert server.client(None).get(server.url + path).status_code in (401, 404)


def test_a_key_is_checked_before_the_body_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as connection:
        connection.sendall(b"PUT /v1/ads/x HTTP/1.1\r\nHost: here\r\nContent-Length: 1000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_uploads_past_a_keys_rate_are_refused_and_roles_keep_to_their_routes(shop, serve):
    uploader = serve(shop, "--role", "upload", uploads_per_second=0.5)
    assert uploader.upload("a").is_success
    refusals = [
        response for response in (uploader.upload("a") for _ in range(3)) if response.status_code == 429
    ]
    assert refusals and refusals[0].headers["retry-after"] == "1"
    for path in ("/v1/score", "/v1/explain"):
        assert uploader.http.post(path, json={"candidates": []}).status_code == 404


def test_an_empty_workspace_is_alive_but_not_ready(tmp_path):
    key = Workspace(Settings(workspace=tmp_path)).keys.create("admin")[1]
    server = Server(tmp_path, key)
    try:
        assert server.wait().http.get("/readyz").status_code == 503
        assert server.http.post("/v1/score", json={"candidates": []}).status_code == 409
        assert server.upload("a", RED).status_code == 409
    finally:
        server.stop()


def test_the_device_is_reported_and_cuda_is_never_faked(server, shop):
    device = server.http.get("/readyz").json()["device"]
    assert server.metric("encoder_workers", device=device) == 1
    refused = run(shop.folder, "serve", check=False, device="cuda", CUDA_VISIBLE_DEVICES="")
    assert refused.returncode and "CUDA did not load" in refused.stderr

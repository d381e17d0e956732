import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sightrank.limits import MAX_CANDIDATES, MAX_JSON_BYTES

ADS = [f"ad{number}" for number in range(120)]


def post(server, candidates, **body):
    return server.http.post("/v1/score", json={"user_id": "u1", "candidates": candidates} | body)


@pytest.fixture(scope="module")
def rates(server):
    assert server.upload("withdrawn").is_success and server.http.delete("/v1/ads/withdrawn").is_success
    return {ad_id: server.pctr(ad_id) for ad_id in [*ADS[:4], "stranger", "another stranger"]}


candidates = st.lists(
    st.fixed_dictionaries(
        {
            "ad_id": st.sampled_from([*ADS[:4], "stranger", "another stranger", "withdrawn"]),
            "bid": st.sampled_from([0, 0.5, 1, 9, 40]),
            "bid_type": st.sampled_from(["cpc", "cpm"]),
        }
    ),
    max_size=40,
)


@given(candidates, st.none() | st.integers(1, 5), st.sampled_from([None, 0, 9, 40]))
def test_ranks_are_those_of_a_plain_stable_sort(server, rates, candidates, top_k, floor):
    priced = [
        (c["ad_id"], c["bid"] if c["bid_type"] == "cpm" else 1000 * rates[c["ad_id"]] * c["bid"])
        for c in candidates
        if c["ad_id"] != "withdrawn"
    ]
    expected = sorted((pair for pair in priced if pair[1] >= (floor or 0)), key=lambda pair: -pair[1])[:top_k]
    answer = post(server, candidates, top_k=top_k, floor_cpm=floor).json()
    assert answer["results"] == [
        {
            "ad_id": ad_id,
            "rank": rank,
            "pctr": pytest.approx(rates[ad_id], abs=1e-6),
            "ecpm": pytest.approx(ecpm, 1e-5),
        }
        for rank, (ad_id, ecpm) in enumerate(expected, start=1)
    ]
    named = list(dict.fromkeys(candidate["ad_id"] for candidate in candidates))
    assert answer["unknown_ads"] == [ad_id for ad_id in named if "stranger" in ad_id]
    assert answer["deleted_ads"] == [ad_id for ad_id in named if ad_id == "withdrawn"]


def test_an_unknown_ad_is_scored_as_a_new_one_with_no_features(server):
    server.upload("blank")
    assert server.pctr("never uploaded") == pytest.approx(server.pctr("blank"), abs=1e-6)


def test_a_number_and_its_text_are_one_id(server):
    server.upload("9007199254740993", features={"topic": "food"})
    answer = server.score([9007199254740993, "9007199254740993"])
    first, second = answer["results"]
    assert (answer["unknown_ads"], first["ad_id"], first["pctr"]) == ([], "9007199254740993", second["pctr"])


def test_features_on_every_side_reach_the_model(server):
    plain = server.pctr("ad1")
    assert server.pctr("ad1", features={"clicked_ads": ["ad2", "ad3"]}) != plain
    assert server.pctr("ad1", "u2") != plain
    low, high = (
        post(server, [{"ad_id": "ad1", "bid": 1, "features": {"match": match}}]).json() for match in (-1, 2)
    )
    assert low["results"][0]["pctr"] < high["results"][0]["pctr"]


def test_the_most_candidates_allowed_are_all_ranked(server):
    answer = server.score((ADS * 100)[:MAX_CANDIDATES])
    assert [result["rank"] for result in answer["results"]] == list(range(1, MAX_CANDIDATES + 1))


@pytest.mark.parametrize("prices", [400, 7])
def test_a_large_request_is_sorted_stably_with_ties_or_without(server, prices):
    offers = [
        {"ad_id": f"x{number}", "bid": number * 37 % prices, "bid_type": "cpm"} for number in range(400)
    ]
    expected = [offer["ad_id"] for offer in sorted(offers, key=lambda offer: -offer["bid"])]
    assert [result["ad_id"] for result in post(server, offers).json()["results"]] == expected


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ('{"candidates": [', 400, "not valid JSON"),
        ('{"candidates": [{"ad_id": "a", "bid": NaN}]}', 400, "bid"),
        (b'{"candidates": [{"ad_id": "\xff", "bid": 1}]}', 400, "not valid JSON"),
        ('{"candidates": [], "features": {"age": ' + "[" * 100_000, 400, "not valid JSON"),
        ("{}", 422, "candidates"),
        ('{"candidates": [{"ad_id": "a", "bid": -1}]}', 422, "candidates[0].bid"),
        ('{"candidates": [{"ad_id": "a", "bid": 1e999}]}', 422, "candidates[0].bid"),
        ('{"candidates": [{"ad_id": "a", "bid": 1, "bid_type": "cpa"}]}', 422, "candidates[0].bid_type"),
        ('{"candidates": [{"ad_id": "' + "a" * 257 + '", "bid": 1}]}', 422, "candidates[0].ad_id"),
        ('{"candidates": [], "topk": 1}', 422, "topk"),
        ('{"candidates": [], "features": {"devise": "phone"}}', 422, "did you mean 'device'"),
        ('{"candidates": [], "features": {"topic": "food"}}', 422, "belongs to the ad side"),
        ('{"candidates": [], "features": {"age": "old"}}', 422, "features.age"),
        ('{"candidates": [{"ad_id": "a", "bid": 1, "features": {"mtch": 1}}]}', 422, "mtch"),
        (json.dumps({"candidates": [{"ad_id": "a", "bid": 1}] * (MAX_CANDIDATES + 1)}), 413, "candidates"),
        (" " * (MAX_JSON_BYTES + 1), 413, "bytes"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_input_is_refused_with_its_cause(server, body, status, named):
    response = server.http.post("/v1/score", content=body)
    assert response.status_code == status
    assert named in response.json()["error"]


def test_a_body_of_undeclared_length_is_limited_too(server):
    chunks = (b" " * (1 << 20) for _ in range(9))
    assert server.http.post("/v1/score", content=chunks).status_code == 413


def test_concurrent_requests_get_their_own_answers_and_a_bad_one_fails_alone(server):
    def body(number):
        features = {"age": "old" if number % 5 == 0 else number, "interests": ["new"] * (number % 4)}
        ads = [{"ad_id": ad_id, "bid": 1} for ad_id in ADS[number % 7 : number % 31]]
        return {"user_id": f"u{number % 40}", "features": features, "candidates": ads}

    def ask(number):
        response = server.http.post("/v1/score", json=body(number))
        return (
            {r["ad_id"]: r["pctr"] for r in response.json()["results"]}
            if response.is_success
            else response.status_code
        )

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(300)))
    assert together == [
        422 if number % 5 == 0 else pytest.approx(ask(number), abs=1e-6) for number in range(300)
    ]


def test_metrics_count_requests_in_buckets_under_a_millisecond_and_hold_no_ids(server):
    before = server.metric("requests_total", route="/v1/score", status="200")
    server.score(["ad1"], "secret-user")
    server.http.get("/v1/ads/secret-ad")
    assert server.metric("requests_total", route="/v1/score", status="200") == before + 1
    page = server.client(None).get("/metrics").text
    assert 'sightrank_request_seconds_bucket{le="0.00025",route="/v1/score"}' in page
    assert "secret" not in page


def test_each_features_missing_and_unseen_values_are_counted(shop, serve):
    server = serve(shop, "--role", "score")
    server.score(["ad1"], features={"device": "Phone", "interests": ["new", "fast", "typo"], "age": 30})

    def shares(feature):
        states = ("known", "missing", "unseen")
        return [server.metric("feature_values_total", feature=feature, state=state) for state in states]

    assert [*map(shares, ("age", "query", "device", "slot"))] == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert shares("interests") == pytest.approx([2 / 3, 0, 1 / 3])

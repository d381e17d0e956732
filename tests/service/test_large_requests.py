"""Scoring requests that are legal JSON, and far larger or deeper than any model reads."""

import json

import pytest

PLAIN = {"ad_id": "ad1", "bid": 1}


def score(server, candidates=(), **features):
    body = {"candidates": [PLAIN | {"features": each} for each in candidates], "features": features}
    return server.http.post("/v1/score", content=json.dumps(body, ensure_ascii=False))


@pytest.mark.parametrize(
    ("features", "field"),
    [
        ({"device": "x" * 7_000_000}, "features.device"),
        ({"interests": ["x" * 30_000]}, "features.interests"),
        ({"interests": [["unread"], "a", "b", "c"]}, "features.interests"),
        ({"candidates": [{}, {"slot": "x" * 30_000}]}, "candidates[1].features.slot"),
        ({"candidates": [{}, {"match": 1}, {"match": "high"}]}, "candidates[2].features.match"),
        ({"candidates": [{"slot": ["a"]}]}, "candidates[0].features.slot"),
        ({"candidates": [{}, {"keywords": {"a": 1}}]}, "candidates[1].features.keywords"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_value_is_refused_by_its_field(server, features, field):
    response = score(server, **features)
    assert (response.status_code, response.json().get("field")) == (422, field)


@pytest.mark.parametrize("depth", [1, 970, 1_000])
def test_a_nested_tag_is_refused_by_name(server, depth):
    body = '{"candidates": [], "features": {"interests": [%s, "a", "b", "c"]}}' % ("[" * depth + "]" * depth)
    response = server.http.post("/v1/score", content=body)
    assert (response.status_code, response.json()["field"]) == (422, "features.interests")


def test_a_list_written_as_text_may_be_longer_than_a_text(server):
    ads = [f"{number:036}" for number in range(999)] + ["ad2"]
    as_text, as_list = (score(server, [{}], clicked_ads=value).json() for value in ("|".join(ads), ads))
    assert as_text["results"] == as_list["results"]


@pytest.mark.parametrize("words", ["cheap fast ", "東京 café "])
def test_long_texts_are_scored_by_their_first_words(server, words):
    long, short = (score(server, [{"snippet": words * times}] * 300).json() for times in (1_800, 25))
    assert long["results"] == short["results"]


@pytest.mark.parametrize(
    "features",
    [
        {"interests": [[]] * 2_000_000},
        {"candidates": [{"snippet": "\ufdfa" * 14}] * 10_000},
        {"candidates": [{"snippet": "…" * 20_000}] * 130},
        {"candidates": [{"keywords": "a|" * 99}] * 10_000},
        {"candidates": [{"keywords": [1e308] * 30}] * 1_000},
        {"candidates": [{"keywords": [10**600] * 10}] * 1_200},
    ],
    ids=[
        "nested lists",
        "texts that expand",
        "texts without words",
        "lists",
        "extreme numbers",
        "long numbers",
    ],
)
def test_more_work_than_others_can_wait_for_is_refused(server, features):
    assert score(server, **features).status_code == 413


def test_the_most_candidates_may_each_have_every_kind_of_feature(server):
    features = {"match": 0.5, "slot": "top", "keywords": ["new", "best", "fast"], "snippet": "a cheap café"}
    assert len(score(server, [features] * 10_000).json()["results"]) == 10_000

import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import regex
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sightrank.errors import Invalid
from sightrank.features.feature_map import FeatureMap
from sightrank.features.types import Lookups
from sightrank.features.vocabulary import Vocabulary, read_vocabularies, write_vocabularies
from sightrank.features.words import first_words
from sightrank.spec import Spec
from sightrank.storage.ads import Ad
from sightrank.tables.logs import logged_ads

TOKENS = ["a", "b", "7", "007", "東", "true"]
TYPES = {"kind": "category", "size": "number", "tags": "tags", "text": "words", "seen": "ads"}
ARROW = {"number": pa.float64(), "tags": pa.list_(pa.string()), "ads": pa.list_(pa.string())}


def feature_map():
    features = {name: {"side": "request", "type": kind, "max_length": 3} for name, kind in TYPES.items()}
    spec = Spec(data={"log": "log.csv", "label": "click", "ad_id": "ad"}, features=features)
    vocabularies = {}
    for index, name in enumerate(["kind", "tags", "text", "ad"]):
        vocabularies[name] = Vocabulary(10 * (index + 1), is_list=name in ("tags", "text"))
        vocabularies[name].extend(TOKENS)
    return FeatureMap(spec, vocabularies, spec.tensors())


def locate(ad_ids):
    return np.array([TOKENS.index(ad_id) + 1 if ad_id in TOKENS else 0 for ad_id in ad_ids], np.int32)


def encoded(**record):
    return {
        name: array[0].tolist()
        for name, array in feature_map().encode("request", [record], Lookups(locate)).items()
    }


def test_each_type_becomes_the_rows_of_its_vocabulary():
    assert encoded(
        kind="b", size="2.5", tags=["a", "zzz"], text="B, 東京 and more", seen=["007", "gone"]
    ) == {
        "request_categories": [12],
        "request_numbers": [2.5],
        "request_lists": [[21, 20, 0], [32, 35, 30]],
        "request_histories": [[4, 0]],
    }


def test_a_list_keeps_its_last_items():
    assert encoded(tags="a|b|7|007")["request_lists"][0] == [22, 23, 24]


@pytest.mark.parametrize(
    ("value", "row"),
    [(7, 13), (7.0, 13), (" 7", 13), ("007", 14), ("7.0", 13), (True, 16), ("True", 16), (None, 10)],
)
def test_a_value_means_the_same_in_any_json_type(value, row):
    assert encoded(kind=value)["request_categories"] == [row]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Toy Story (1995)", ["toy", "story", "1995"]),
        ("东京tower", ["东", "京", "tower"]),
        ("ラーメンを", ["ラ", "ー", "メ", "ン", "を"]),
        ("ＳＡＬＥ Straße", ["sale", "strasse"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
    ],
)
def test_text_splits_into_words_or_characters(text, expected):
    assert first_words(text, 50) == expected


@settings(max_examples=500)
@given(
    st.text("aZ9_ .\x1f") | st.text("aß7 東ｶﾞe\u0301\u1100\u1161=\u0338\ufdfa…", min_size=30),
    st.integers(1, 4),
)
def test_reading_only_the_first_words_gives_what_reading_the_whole_text_gives(text, count):
    whole = unicodedata.normalize("NFKC", text).casefold()
    assume(not regex.search(r"\p{M}{31}", whole))
    unspaced = r"\p{Han}\p{Katakana}"
    words = regex.findall(rf"[{unspaced}]|(?:(?![{unspaced}])[\p{{L}}\p{{N}}\p{{M}}])+", whole)
    assert first_words(text, count) == words[:count]


def test_an_endless_run_of_marks_is_cut_before_it_is_sorted():
    assert first_words("x" + "\u0316" * 19_000 + " y", 50) == ["x" + "\u0316" * 30, "y"]


@pytest.mark.parametrize(
    "record",
    [
        {"size": "big"},
        {"size": "nan"},
        {"size": 1e300},
        {"kind": ["a"]},
        {"tags": [{"a": 1}]},
        {"tags": ["a"] * 1001},
    ],
)
def test_a_wrong_value_is_refused_by_name(record):
    with pytest.raises(Invalid) as refusal:
        encoded(**record)
    assert refusal.value.field == f"features.{next(iter(record))}"


token = st.sampled_from([*TOKENS, "", " a ", "unseen"])
records = st.fixed_dictionaries(
    {
        "kind": st.none() | token,
        "size": st.none() | st.floats(-1e30, 1e30),
        "tags": st.none() | st.lists(st.none() | token, max_size=6),
        "text": st.none() | st.text("ab7 東,", max_size=12),
        "seen": st.none() | st.lists(token, max_size=6),
    }
)


def without_padding(array):
    return [[row for row in field if row] for field in array.tolist()] if array.ndim == 2 else array


@given(st.lists(records, min_size=1, max_size=8))
def test_a_column_and_a_lone_request_give_the_same_numbers(rows):
    schema = pa.schema({name: ARROW.get(kind, pa.string()) for name, kind in TYPES.items()})
    in_bulk = feature_map().encode_columns(
        "request", pa.RecordBatch.from_pylist(rows, schema), Lookups(locate)
    )
    for index, row in enumerate(rows):
        for name, alone in feature_map().encode("request", [row], Lookups(locate)).items():
            np.testing.assert_equal(without_padding(in_bulk[name][index]), without_padding(alone[0]))


def test_an_id_stays_as_it_was_typed():
    ids = Vocabulary(1, is_list=False, is_id=True)
    ids.extend(["7", "true"])
    assert ids.rows_of([7, "7.0", "True"]) == [2, 1, 1]


@pytest.mark.parametrize(("ads", "features"), [(None, {}), ("ads.csv", {"promo": "sale"})])
def test_a_blank_cell_falls_back_on_a_file_of_ads_and_on_nothing_else(ads, features):
    data = {"log": "log.csv", "label": "click", "ad_id": "ad", "ads": ads}
    spec = Spec(data=data, features={"promo": {"side": "ad", "type": "category"}})
    [logged_ad], _ = logged_ads(spec, pa.record_batch({"ad": ["a"], "promo": pa.array([None], pa.string())}))
    assert logged_ad.applied_to(Ad("a", {"promo": "sale"})).features == features


def test_vocabularies_come_back_as_they_were_saved(tmp_path):
    saved, loaded = Vocabulary(5, is_list=False), Vocabulary(5, is_list=False)
    saved.extend(["", "line\nbreak", *map(str, range(2_500))])
    write_vocabularies(tmp_path / "vocabularies", {"name": saved})
    read_vocabularies(tmp_path / "vocabularies", {"name": loaded}, lambda: None)
    assert loaded.rows == saved.rows

"""`evaluate --baseline` and `--by`, on the shop's log."""

from collections import Counter

import pytest

from sightrank.errors import Invalid
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.predict import predict
from tests.support.processes import run
from tests.support.shop import read_rows, write_rows


@pytest.fixture
def rows(shop):
    return [row | {"old": 0.2} for row in read_rows(shop.spec.with_name("clicks.csv"))[-3_000:]]


@pytest.fixture
def measured(shop, tmp_path):
    def measure(rows, **options):
        return evaluate(shop.workspace(), str(write_rows(tmp_path / "log.csv", rows)), None, None, **options)

    return measure


def test_a_model_is_no_better_than_its_own_predictions(shop, rows, measured, tmp_path):
    predict(shop.workspace(), str(write_rows(tmp_path / "in.csv", rows)), tmp_path / "out.csv", None)
    found = measured(read_rows(tmp_path / "out.csv"), baseline="pctr")
    assert found["baseline"]["verdict"] == "undecided"
    assert found["baseline"]["metrics"] == pytest.approx(found["all"], rel=1e-5)


def test_gaps_certainties_and_trained_rows_are_pointed_out(rows, measured, capsys):
    rows[0]["old"], rows[1]["old"], rows[2]["old"] = "", "NA", 0
    found = measured(rows, baseline="OLD")
    assert (found["all"]["rows"], found["baseline"]["model_metrics"]["rows"]) == (3_000, 2_998)
    said = capsys.readouterr().err
    assert all(part in said for part in ("empty in 2 rows", "0 or 1 in 1 rows", "flatters"))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("olde", 0.2, "no column 'olde'; did you mean 'old'"),
        ("Click", 0.2, "'Click' holds no predictions"),
        ("device", 0.2, "'device' holds no predictions"),
        ("old", 12.5, "line 2: old is 12.5; --baseline needs .* from 0 to 1"),
        ("old", -1.5, "Convert percentages or logits"),
        ("old", "2%", "line 2: old is '2%', not a number"),
        ("old", "", "empty in every row"),
        ("old", 1, "only 0 and 1"),
    ],
)
def test_a_bad_baseline_is_refused_with_the_reason(rows, measured, column, value, message):
    with pytest.raises(Invalid, match=message):
        measured([row | {"old": value} for row in rows[:50]], baseline=column)


def test_rows_are_grouped_by_a_column_an_ads_feature_a_day_or_a_range(shop, rows, measured):
    def sizes(column):
        return {value: each["rows"] for value, each in measured(rows, by=column)["by"]["values"].items()}

    topics = {ad["ad_id"]: ad["topic"] for ad in read_rows(shop.spec.with_name("ads.csv"))}
    assert sizes("slot") == Counter(row["slot"] or "(empty)" for row in rows)
    assert sizes("Topic") == Counter(topics[row["ad_id"]] for row in rows)
    assert list(sizes("time")) == ["2026-01-06", "2026-01-07", "2026-01-08"]
    assert list(sizes("match").values()) == pytest.approx([300] * 10, abs=5)
    rows = [row | {"line": number} for number, row in enumerate(rows)]
    assert sizes("line")["(all others)"] == 2_000
    with pytest.raises(Invalid, match="did you mean 'device'"):
        sizes("devise")


def test_the_command_marks_where_the_model_is_off_and_ends_with_its_verdict(shop, rows, tmp_path):
    for number, row in enumerate(rows):
        row |= {"site": "broken\x1b[2J", "click": 0} if number % 10 == 0 else {"site": "fine"}
    log = write_rows(tmp_path / "log.csv", rows)
    said = run(shop.folder, "evaluate", log, "--baseline", "old", "--by", "site").stdout
    assert "broken\\x1b[2J (too high)" in said
    assert "where site is 'broken\\x1b[2J' (no clicks)." in said
    assert said.splitlines()[-1].startswith("The model is better than old: log loss differs by -0.")

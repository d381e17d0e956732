import numpy as np
import pytest

from sightrank.errors import Invalid
from sightrank.spec import load_spec
from sightrank_pipelines.draft.draft import draft
from tests.pipelines.test_draft import ADS, BASE, CLICK, ROWS, USERS, saved, uses
from tests.support.processes import run

RANDOM = np.random.default_rng(1)
SHOWN = RANDOM.lognormal(5, 1.5, ROWS).astype(int) + 1
CLICKS = RANDOM.binomial(SHOWN, 0.01 + ADS / 3_000)
FEW = RANDOM.integers(1, 30, ROWS)
RARE_CLICKS = np.minimum(RANDOM.binomial(FEW, 0.01), 1)


@pytest.mark.parametrize(
    ("clicks", "shown"),
    [("Clicks", "Impr."), ("metrics.clicks", "imps"), ("click_count", "views"), ("Link clicks", "shows")],
)
def test_a_report_is_known_by_its_names(tmp_path, clicks, shown):
    log = saved(tmp_path / "log.csv", {"Ad ID": ADS, clicks: CLICKS, shown: [f"{n:,}" for n in SHOWN]})
    assert uses(log) == {"Ad ID": "data.ad_id", clicks: "data.label", shown: "data.impressions"}
    assert draft(str(log), None, {}).click_rate == pytest.approx(CLICKS.sum() / SHOWN.sum())


def test_what_a_report_measures_is_left_out_and_what_was_set_beforehand_is_kept(tmp_path):
    cost = CLICKS * RANDOM.uniform(0.3, 0.5, ROWS)
    left_out = {
        "CTR": [f"{rate:.2%}" for rate in CLICKS / SHOWN],
        "Cost": [f"${amount:,.2f}" for amount in cost],
        "Avg. CPC": [f"{amount / n:.2f}" if n else " --" for amount, n in zip(cost, CLICKS, strict=True)],
        "Conversions": RANDOM.binomial(CLICKS, 0.1),
        "m1": (CLICKS / SHOWN).round(4),
        "m2": cost,
        "m3": RANDOM.binomial(CLICKS, 0.2),
    }
    kept = {
        "Max. CPC": RANDOM.random(ROWS).round(2),
        "past_ctr": 0.01 + ADS / 3_000,
        "price": ADS + 0.5,
        "network": np.where(SHOWN > 1_000, "search", "partners"),
    }
    report = {"ad_id": ADS, "Clicks": CLICKS, "Impressions": SHOWN}
    log = saved(tmp_path / "log.csv", report | left_out | kept)
    guesses = draft(str(log), None, {}).guesses
    assert [guess.column for guess in guesses if guess.type] == list(kept)
    assert [guess.column for guess in guesses if "leaks" in guess.reason] == list(left_out)


@pytest.mark.parametrize(
    ("label", "clicks", "counts", "use"),
    [
        ("clicks", RARE_CLICKS, FEW, "data.impressions"),
        ("click", RARE_CLICKS, FEW, "data.impressions?"),
        ("clicks", CLICK, FEW, "data.impressions?"),
        ("click", CLICK, FEW, "request category?"),
        ("clicks", CLICK, FEW % 4, "request category"),
        ("clicks", CLICK, np.arange(ROWS) + 1, "left out"),
        ("clicks", CLICK, ADS % 20 + 1, "ad category"),
    ],
    ids=["sparse", "singular", "unrelated", "so far", "from zero", "row ID", "the ad's"],
)
def test_clicks_of_0_and_1_make_a_report_only_with_evidence(tmp_path, label, clicks, counts, use):
    log = saved(tmp_path / "log.csv", {"ad_id": ADS, label: clicks, "impressions": counts})
    assert uses(log)["impressions"] == use


@pytest.mark.parametrize(
    ("name", "cells", "use"),
    [
        ("sample_weight", FEW / 7, "data.weight"),
        ("sample_weight", FEW - 1, "data.weight?"),
        ("weight", np.where(CLICK, 1, 10), "data.weight"),
        ("weight", FEW / 7, "data.weight?"),
        ("weight", ADS + 0.5, "ad number"),
        ("weight", USERS + 0.5, "request number?"),
    ],
)
def test_a_rows_weight_is_told_from_a_products(tmp_path, name, cells, use):
    assert uses(saved(tmp_path / "log.csv", BASE | {name: cells}))[name] == use


def test_a_leak_is_judged_by_the_rows_that_count(tmp_path):
    counts = np.arange(ROWS) % 2 == 0
    dwell = np.where(counts, CLICK * 20, RANDOM.integers(2, size=ROWS) * 20) + RANDOM.random(ROWS)
    log = saved(tmp_path / "log.csv", BASE | {"dwell": dwell, "w": np.where(counts, 1_000, 1)})
    assert (uses(log)["dwell"], uses(log, weight="w")["dwell"]) == ("request number", "left out")


def test_options_name_what_no_name_gives(tmp_path):
    log = saved(tmp_path / "log.csv", {"ad_id": ADS, "k": CLICKS, "n": SHOWN, "w": FEW})
    options = ("--label", "k", "--impressions", "n", "--weight", "w", "--out", tmp_path / "spec.toml")
    run(tmp_path / "w", "init", log, *options)
    data = load_spec(tmp_path / "spec.toml").data
    assert (data.label, data.impressions, data.weight) == ("k", "n", "w")
    with pytest.raises(Invalid, match="--impressions"):
        uses(log, label="k")
    with pytest.raises(Invalid, match="no more of the first"):
        uses(log, label="n", impressions="k")
    named = saved(tmp_path / "named.csv", {"ad_id": ADS, "k": CLICKS, "imps": SHOWN, "w": -FEW})
    assert uses(named, label="k")["imps"] == "data.impressions"
    with pytest.raises(Invalid, match="a weight is above 0"):
        uses(named, label="k", weight="w")


def test_the_headlines_are_a_report_of_one_row_for_each_ad(real_data):
    found = uses(real_data / "headlines" / "train.parquet")
    assert (found["clicks"], found["impressions"]) == ("data.label", "data.impressions")
    assert (found["headline"], found["week"]) == ("ad sentence", "request category?")

"""Logs whose rows sum up impressions, or have weights."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sightrank.errors import Invalid
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.train import train
from tests.support.simulation import fitted_on, impressions, spec_for, training_data_for

LOG, FRESH = (
    impressions(60_000, users=range(10), ads=range(100)),
    impressions(3_000, 9, 1, range(10), range(100)),
)
SUMMED = {"impressions": "shown", "time": None}


def summed(log):
    table = (
        pa.table(log)
        .group_by(["user", "ad", "style"], use_threads=False)
        .aggregate([("click", "sum"), ("click", "count")])
    )
    return table.rename_columns({"click_sum": "click", "click_count": "shown"}).to_pydict()


def test_a_report_gives_the_model_of_its_rows(tmp_path):
    from_rows = fitted_on(tmp_path, LOG, FRESH, {"time": None}, train={})
    from_report = fitted_on(tmp_path, summed(LOG), FRESH, SUMMED, train={})
    assert np.abs(from_report - from_rows).mean() < 0.01
    assert from_report.mean() == pytest.approx(from_rows.mean(), rel=0.01)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_weights_undo_a_sampling_in_any_unit(tmp_path, unit):
    rate = np.where((LOG["click"] == 0) & (LOG["user"] < 5), 0.2, 1)
    kept = np.random.default_rng(1).random(len(rate)) < rate
    log = {name: column[kept] for name, column in (LOG | {"w": unit / rate}).items()}
    pctr, thinned = fitted_on(tmp_path, log, FRESH, {"weight": "w"}), FRESH["user"] < 5
    for part in (thinned, ~thinned):
        assert pctr[part].mean() == pytest.approx(FRESH["truth"][part].mean(), rel=0.04)


def test_evaluate_and_a_warm_start_take_a_report_or_its_rows(workspace, tmp_path):
    spec = spec_for(tmp_path, summed(LOG), SUMMED)
    train(workspace, spec, warm_start=False, promote=True)
    pq.write_table(pa.table(LOG), rows := tmp_path / "rows.parquet")
    of_report, of_rows = (evaluate(workspace, str(log), None, None)["all"] for log in (spec.data.log, rows))
    assert of_report == pytest.approx(of_rows | {"rows": 1_000})
    assert train(workspace, spec_for(tmp_path, FRESH, SUMMED), warm_start=True, promote=True).promoted
    with pytest.raises(Invalid, match="has no column 'shown'"):
        train(workspace, spec_for(tmp_path, FRESH, SUMMED), warm_start=False, promote=True)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ("5,4,1", r"line 62: it has more clicks \(5\) than impressions \(4\)"),
        ("-1,4,1", "line 62: click is '-1', not a count"),
        ("1,,1", "line 62: shown is empty, not a count"),
        ("1,4,0", "line 62: w is '0', not a positive weight"),
        ("1,4,", "line 62: w is empty, not a positive weight"),
        ("0,0,1", None),
    ],
)
def test_a_bad_count_or_weight_is_a_bad_row_and_an_unshown_row_is_dropped(tmp_path, cells, reason):
    good = 'u,a,0,"1,200","12,000",2\n' * 60
    (log := tmp_path / "report.csv").write_text(f"user,ad,style,click,shown,w\n{good}u,a,0,{cells}\n")
    loading = training_data_for(tmp_path, FRESH, SUMMED | {"weight": "w", "log": str(log)})
    if reason:
        with pytest.raises(Invalid, match=reason), loading:
            pass
    else:
        with loading as data:
            summary = data.rows.summary
        assert (summary.rows, summary.clicks, summary.shown) == pytest.approx((60, 72_000, 720_000))

"""Rows that share a request, on simulated logs."""

import numpy as np
import pytest

from sightrank_training.ctr.data.dataset import stacked
from sightrank_training.ctr.data.requests import repeats, rival_rows
from sightrank_training.ctr.data.splitting import split
from tests.support.simulation import impressions, training_data_for

PAGES = impressions(8_000) | {name: impressions(2_000)[name].repeat(4) for name in ("time", "user")}
SAMPLED = PAGES | {"click": np.tile([1, 0, 0, 0], 2_000)}


@pytest.mark.parametrize(("log", "rivals"), [(SAMPLED, 4), (PAGES, 1), (impressions(8_000), 1)])
def test_a_requests_rows_are_rivals_only_if_they_share_one_click(tmp_path, log, rivals):
    with training_data_for(tmp_path, log) as data:
        assert rival_rows(data.rows) == rivals


@pytest.mark.parametrize("order", ["time", "random"])
def test_rival_rows_are_held_out_together(tmp_path, order):
    with training_data_for(tmp_path, SAMPLED, {"split": order}) as data:
        training, validation = (stacked(list(part)) for part in split(data.rows, hold_out_ads=True)[:2])
    assert not {*training["time"]} & {*validation["time"]}
    assert training["click"].mean() == validation["click"].mean() == 0.25
    assert len(validation["ad"]) / 8_000 == pytest.approx(0.2, abs=0.03)
    assert len({*validation["ad"]} - {*training["ad"]}) >= 5


def test_repeats_are_the_same_for_a_report_and_its_rows(tmp_path):
    cells = impressions(300) | {"user": np.arange(300) % 3, "ad": np.arange(300) // 3}
    rows = {name: column.repeat(20) for name, column in cells.items()}
    with training_data_for(tmp_path / "rows", rows) as data:
        of_rows = repeats(data.rows)[1:]
    report = cells | {"shown": np.full(300, 20)}
    with training_data_for(tmp_path / "report", report, {"impressions": "shown"}) as data:
        assert (repeats(data.rows)[1:] == of_rows).all()
    assert 10 < of_rows.mean() < 40


def test_an_ad_with_one_request_repeats_it_every_time(tmp_path):
    report = impressions(100) | {"ad": np.arange(100), "shown": 1 + np.arange(100)}
    with training_data_for(tmp_path, report, {"impressions": "shown"}) as data:
        assert (repeats(data.rows)[1:] == report["shown"]).all()

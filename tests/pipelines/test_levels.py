"""Ordinary logs, all simulated, must give pCTRs that add up on the days after them."""

from dataclasses import replace

import numpy as np
import pytest

from sightrank.arrays import sigmoid
from sightrank.clock import DAY
from sightrank_pipelines.train import train
from sightrank_training.ctr.data.late_clicks import without_late_clicks
from tests.support.simulation import (
    clicked,
    fitted_on,
    impressions,
    joined,
    predictions,
    ratio_on,
    spec_for,
    training_data_for,
)

ROWS = 30_000
LOG, FRESH = impressions(ROWS), impressions(5_000, seed=9, day=20)
SHARE = np.arange(ROWS) / ROWS


def test_the_last_hours_of_a_day_do_not_set_the_level(tmp_path):
    log = clicked(LOG, LOG["truth"] * np.where(SHARE > 21 / 24, 0.5, 1))
    assert fitted_on(tmp_path, log, FRESH).mean() / FRESH["truth"].mean() == pytest.approx(15 / 16, abs=0.03)


@pytest.mark.parametrize(
    "arrived",
    [SHARE < 0.95, SHARE < 0.9, SHARE < 0.4, 1 - np.exp(-12 * (1 - SHARE))],
    ids=["5%", "10%", "60%", "gradually"],
)
def test_rows_whose_clicks_have_not_arrived_are_left_out(tmp_path, arrived):
    pctr = fitted_on(tmp_path, clicked(LOG, LOG["truth"] * arrived), FRESH)
    assert pctr.mean() == pytest.approx(FRESH["truth"].mean(), rel=0.035)


@pytest.mark.parametrize("last_days", [1.0, 0.5, 0.2])
def test_a_click_rate_that_has_held_for_days_is_kept_and_followed(tmp_path, last_days):
    log = LOG | {"time": LOG["time"][0] + 10 * DAY * SHARE}
    log = clicked(log, log["truth"] * np.where(SHARE > 0.6, last_days, 1))
    with training_data_for(tmp_path, log) as data:
        assert without_late_clicks(data.rows).summary.rows == ROWS
    assert fitted_on(tmp_path, log, FRESH).mean() == pytest.approx(
        last_days * FRESH["truth"].mean(), rel=0.06
    )


def test_new_ads_follow_a_shift_that_short_lived_ads_could_take_for_their_own(tmp_path):
    weeks = [
        impressions(6_000, week, 0, ads=range(20 * week, 20 * week + 20), offset=-1 - (week > 3))
        for week in range(6)
    ]
    log = joined(*weeks) | {"time": LOG["time"][0] + np.arange(36_000) * 7 * DAY / 6_000}
    fresh = impressions(5_000, 9, 50, ads=range(1_000, 1_200), offset=-2)
    assert fitted_on(tmp_path, log, fresh).mean() == pytest.approx(fresh["truth"].mean(), rel=0.1)


@pytest.mark.parametrize("by", ["click", "truth", "ad"])
def test_the_order_of_rows_that_share_a_time_does_not_matter(tmp_path, by):
    order = np.argsort(LOG[by], kind="stable")
    log = {name: column[order] for name, column in LOG.items()} | {"time": np.full(ROWS, LOG["time"][0])}
    pctr = fitted_on(tmp_path, log, FRESH)
    assert pctr.mean() == pytest.approx(FRESH["truth"].mean(), rel=0.03)
    assert np.corrcoef(pctr, FRESH["truth"])[0, 1] > 0.97


@pytest.mark.parametrize("rare", [(1, 2, 3), np.linspace(0.5, 3, 200)], ids=["few values", "many"])
def test_a_number_that_is_mostly_zero_survives_an_outlier(tmp_path, rare):
    random = np.random.default_rng(1)
    visits = np.where(random.random(ROWS) < 0.05, random.choice(rare, ROWS), 0.0)
    visits[7], truth = 9_999, sigmoid(-3 + 2.5 * (visits > 0))
    log = clicked(LOG | {"visits": visits}, truth)
    pctr = fitted_on(tmp_path, log, log, features={"visits": {"side": "request", "type": "number"}})
    assert pctr[visits > 0].mean() == pytest.approx(truth[visits > 0].mean(), rel=0.08)


@pytest.mark.parametrize(
    ("days", "levels", "refused"),
    [
        ((1, 1, 0.6, 1), (1, 1, 0.9, 0.92), ()),
        ((1, 0.6, 0.6, 0.6, 0.6), (1, 0.87, 0.8, 0.6, 0.6), ()),
        ((0.3, 0.3, 0.3, 0.3), (1, 1, 0.37, 0.3), (0, 1)),
    ],
    ids=["one odd day", "a shift", "a collapse"],
)
def test_daily_retraining_takes_the_weeks_level_until_a_shift_has_held(
    workspace, tmp_path, days, levels, refused
):
    logs, found = [impressions(8_000)], []
    train(workspace, spec_for(tmp_path, logs[0]), warm_start=False, promote=True)
    for index, factor in enumerate(days):
        day = impressions(8_000, seed=index + 1, day=index + 1)
        logs.append(clicked(day, day["truth"] * factor, seed=index + 50))
        done = train(workspace, spec_for(tmp_path, joined(*logs)), warm_start=True, promote=True)
        assert bool(done.refusals) == (index in refused)
        found.append(ratio_on(workspace, tmp_path, FRESH))
    assert found == pytest.approx(levels, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_warm_start_on_few_rows_changes_little(tmp_path, seed, parent):
    with training_data_for(tmp_path, impressions(300, seed=seed + 1, day=1), train={}) as data:
        trainer = data.trainer(data.dataset.spec)
        trainer = replace(
            trainer, parent=parent, parent_rate=predictions(parent, trainer, data.rows).pctr.mean()
        )
        child, _ = trainer.final(trainer.trial(data.rows), data.rows)
    with training_data_for(tmp_path, FRESH) as data:
        trainer = data.trainer(data.dataset.spec)
        before, after = (
            predictions(each, trainer, data.rows)._replace(click=FRESH["truth"]) for each in (parent, child)
        )
    assert after.losses.mean() < 1.002 * before.losses.mean()


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    with training_data_for(tmp_path_factory.mktemp("parent"), LOG, train={}) as data:
        trainer = data.trainer(data.dataset.spec)
        return trainer.final(trainer.trial(data.rows), data.rows)[0]

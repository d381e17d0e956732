import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from sightrank.arrays import sigmoid
from sightrank.evaluation import Predictions, unsampled
from sightrank_training.ctr.calibration import Calibration, Scored, with_level, with_slope
from sightrank_training.ctr.click_history import ClickHistory

ROWS = 200_000
LOGITS = np.random.default_rng(0).normal(-2, 1, ROWS)
ADS = np.arange(ROWS) % 20_000


def scored(true_logits, ads=ADS, kept=1.0, effects=0.0):
    random, every = np.random.default_rng(1), np.arange(ROWS)
    click = random.random(ROWS) < sigmoid(true_logits)
    rows = Predictions(true_logits, *unsampled(click, np.ones(ROWS), kept), every, ads, ads % 4 == 0)
    sampled = click | (random.random(ROWS) < kept)
    return Scored(
        rows.where(sampled), LOGITS[sampled], (effects + 0 * LOGITS)[sampled], every[sampled] / ROWS
    )


@pytest.mark.parametrize("kept", [1.0, 0.3])
def test_a_clear_error_gets_the_correction_of_a_plain_logistic_regression(kept):
    held_out = scored(0.6 * LOGITS + np.where(ADS % 4 == 0, -1.5, -0.2), kept=kept)
    rows, plain = held_out.rows, LogisticRegression(C=np.inf, tol=1e-8)
    plain.fit(np.c_[held_out.logits, rows.is_new], rows.click, rows.weight)
    fitted = with_slope(Calibration(), held_out, -np.inf)
    assert (fitted.scale, fitted.new_offset - fitted.old_offset) == pytest.approx(plain.coef_[0], abs=0.01)


def test_an_error_that_a_few_ads_could_show_by_chance_is_left_alone():
    ads = np.arange(ROWS) % 16
    quirks = np.array(
        [0.9, -0.5, 0.6, -0.4, -0.7, 0.8, -0.6, 0.5, 0.6, -0.3, 0.4, -0.8, -0.5, 0.7, 0.3, -0.2]
    )
    fitted = with_slope(Calibration(), scored(LOGITS + quirks[ads], ads), -np.inf)
    assert fitted.new_offset == fitted.old_offset


def test_the_level_of_the_newest_rows_is_not_taken_up():
    held_out = scored(LOGITS - 0.7 * (np.arange(ROWS) >= ROWS / 2))
    assert with_slope(Calibration(), held_out, 0.5) == pytest.approx(Calibration(), abs=0.01)


def history(*daily_ratios, hours=24):
    """Days in order, each expecting 2,400 clicks."""
    clicks = 100.0 * np.repeat(daily_ratios, 24)[: 24 * (len(daily_ratios) - 1) + hours]
    ones = np.ones(len(clicks))
    return ClickHistory(np.arange(len(clicks)) * 1.0, 1e3 * ones, 1e3 * ones, clicks, 100 * ones)


def test_served_rates_without_a_position_add_up_to_the_clicks_with_one():
    effects = np.where(np.arange(ROWS) % 3 == 0, 1.0, -1.0)
    sample = scored(LOGITS + effects, effects=effects)
    fresh = ClickHistory(*np.array([[0, ROWS, ROWS, sample.rows.clicks, 0]], float).T)
    fitted, _ = with_level(Calibration(), sample, fresh, None, None)
    assert sigmoid(sample.served_logits(fitted)).sum() == pytest.approx(sample.rows.clicks, rel=1e-3)
    assert sample.calibrated(fitted).expected_clicks == pytest.approx(sample.rows.clicks, rel=1e-3)
    assert sigmoid(LOGITS).sum() != pytest.approx(sample.rows.clicks, rel=0.02)


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ((1, 1, 1, 1, 1, 1, 0.3), 0.9),
        ((1, 1, 1, 1, 1, 0.65, 0.65), 0.9),
        ((1, 1, 1, 1, 0.6, 0.6, 0.6), 0.6),
        ((1, 1.5, 1.5, 1.5, 1.5, 1.5, 1.5), 1.5),
        ((1, 1, 1, 1, 0.3, 1, 0.3), 0.8),
    ],
)
def test_the_level_is_the_weeks_until_a_shift_has_held_for_three_days(days, expected):
    assert history(*days).ratio() == pytest.approx(expected, abs=0.005)


def test_hours_before_the_whole_days_do_not_count():
    day_and_a_bit = history(1, 1, hours=3)
    day_and_a_bit.clicks[[0, 1, 2, 24, 25, 26]] = 20
    assert day_and_a_bit.ratio() == pytest.approx((21 + 3 * 0.2) / 24, abs=0.002)

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from sightrank.arrays import sigmoid
from sightrank.evaluation import Predictions, sampling_weights
from sightrank_training.ctr.calibration import fit_calibration

ROWS = 200_000


def held_out(true_logits, ads, kept=1.0):
    random = np.random.default_rng(1)
    click, every = random.random(ROWS) < sigmoid(true_logits), np.arange(ROWS)
    rows = Predictions(true_logits, click, sampling_weights(click, kept), every, ads, ads % 4 == 0)
    return rows, click | (random.random(ROWS) < kept)


LOGITS = np.random.default_rng(0).normal(-2, 1, ROWS)
ADS = np.arange(ROWS) % 20_000


@pytest.mark.parametrize("kept", [1.0, 0.3])
def test_a_clear_error_gets_the_correction_of_a_plain_logistic_regression(kept):
    rows, sampled = held_out(0.6 * LOGITS + np.where(ADS % 4 == 0, -1.5, -0.2), ADS, kept)
    rows, logits = rows.where(sampled), LOGITS[sampled]
    plain = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-8)
    plain.fit(np.c_[logits, ~rows.is_new, rows.is_new], rows.click, rows.weight)
    assert fit_calibration(logits, np.zeros(len(logits)), rows) == pytest.approx(plain.coef_[0], abs=0.01)


def test_an_error_that_a_few_ads_could_show_by_chance_is_left_alone():
    ads = np.arange(ROWS) % 16
    quirks = np.array(
        [0.9, -0.5, 0.6, -0.4, -0.7, 0.8, -0.6, 0.5, 0.6, -0.3, 0.4, -0.8, -0.5, 0.7, 0.3, -0.2]
    )
    rows, _ = held_out(LOGITS + quirks[ads], ads)
    assert rows.click.sum() > 1.05 * sigmoid(LOGITS).sum()
    fitted = fit_calibration(LOGITS, np.zeros(ROWS), rows)
    assert fitted.apply(LOGITS, rows.is_new).mean() == pytest.approx(LOGITS.mean(), abs=1e-6)


def test_served_rates_without_a_position_add_up_to_the_clicks_with_one():
    effects = np.where(np.arange(ROWS) % 3 == 0, 1.0, -1.0)
    rows, _ = held_out(LOGITS + effects, ADS)
    served = sigmoid(fit_calibration(LOGITS, effects, rows).apply(LOGITS, rows.is_new))
    assert served.sum() == pytest.approx(rows.click.sum(), rel=0.01)
    assert sigmoid(LOGITS).sum() != pytest.approx(rows.click.sum(), rel=0.02)

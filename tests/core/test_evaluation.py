import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from sightrank.evaluation import Predictions, measure, unsampled


def predictions(rows=3_000, rate=0.25):
    random = np.random.default_rng(0)
    pctr = random.uniform(0.05, 0.95, rows).round(1).clip(0.05, 0.95)
    click = random.random(rows) < pctr
    users = random.integers(-1, 400, rows)
    return Predictions(pctr, *unsampled(click, np.ones(rows), rate), users, users, users > 200)


def test_the_measures_match_plain_ones_with_ties_and_sampling():
    rows = predictions()
    users = [rows.where(rows.user == user) for user in range(400)]
    users = [user for user in users if 0 < user.click.sum() < len(user.click)]
    by_user = [roc_auc_score(user.click, user.pctr, sample_weight=user.weight) for user in users]
    found = measure(rows)
    assert {name: found[name] for name in ("rows", "auc", "gauc", "logloss", "calibration")} == pytest.approx(
        {
            "rows": 3_000,
            "auc": roc_auc_score(rows.click, rows.pctr, sample_weight=rows.weight),
            "gauc": np.average(by_user, weights=[user.weight.sum() for user in users]),
            "logloss": log_loss(rows.click, rows.pctr, sample_weight=rows.weight),
            "calibration": (rows.pctr[rows.click == 1].sum() + 4 * rows.pctr[rows.click == 0].sum())
            / rows.click.sum(),
        }
    )


def test_rows_without_clicks_have_no_auc_or_calibration():
    rows = predictions()
    found = measure(rows.where(rows.click == 0))
    assert (found["auc"], found["gauc"], found["calibration"]) == (None, None, None)


def test_summed_rows_measure_as_the_rows_they_sum_up():
    rows = predictions(rate=1)
    groups, places = np.unique(np.c_[rows.pctr, rows.user], axis=0, return_inverse=True)
    shown, users = np.bincount(places), groups[:, 1].astype(int)
    summed = Predictions(
        groups[:, 0], np.bincount(places, rows.click) / shown, shown, users, users, users > 200
    )
    assert len(shown) < 3_000
    assert measure(summed) == pytest.approx(measure(rows) | {"rows": len(shown)})


@pytest.mark.parametrize("name", ["auc", "logloss", "calibration"])
def test_a_margin_is_the_spread_over_repeated_logs(name):
    random, ones, found = np.random.default_rng(0), np.ones(2_000), []
    for _ in range(300):
        pctr = random.beta(2, 40, 2_000)
        found.append(measure(Predictions(pctr, random.random(2_000) < pctr, ones, -ones, ones, ones)))
    spread, margin = (
        np.std([each[name] for each in found]),
        np.mean([each[f"{name}_margin"] for each in found]),
    )
    assert margin == pytest.approx(1.96 * spread, rel=0.2)

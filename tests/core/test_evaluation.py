import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from sightrank.evaluation import Predictions, measure, sampling_weights


def predictions(rows=3_000, rate=0.25):
    random = np.random.default_rng(0)
    pctr = random.uniform(0.05, 0.95, rows).round(1).clip(0.05, 0.95)
    click = random.random(rows) < pctr
    users = random.integers(-1, 400, rows)
    return Predictions(pctr, click, sampling_weights(click, rate), users, users, users > 200)


def test_the_measures_match_plain_ones_with_ties_and_sampling():
    rows = predictions()
    users = [rows.where(rows.user == user) for user in range(400)]
    users = [user for user in users if 0 < user.click.sum() < len(user.click)]
    by_user = [roc_auc_score(user.click, user.pctr, sample_weight=user.weight) for user in users]
    assert measure(rows) == pytest.approx(
        {
            "rows": 3_000,
            "auc": roc_auc_score(rows.click, rows.pctr, sample_weight=rows.weight),
            "gauc": np.average(by_user, weights=[user.weight.sum() for user in users]),
            "logloss": log_loss(rows.click, rows.pctr, sample_weight=rows.weight),
            "calibration": (rows.pctr[rows.click].sum() + 4 * rows.pctr[~rows.click].sum())
            / rows.click.sum(),
        }
    )


def test_rows_without_clicks_have_no_auc_or_calibration():
    rows = predictions()
    found = measure(rows.where(~rows.click))
    assert (found["auc"], found["gauc"], found["calibration"]) == (None, None, None)

"""Fits LightGBM as a careful user would."""

from collections.abc import Callable

import lightgbm
import numpy as np

from benchmarks.peers.click_rates import FOLDS

Predict = Callable[[], np.ndarray]

_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.04,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.6,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "num_threads": 1,
    "verbose": -1,
}


def boost(
    inputs: Callable[[np.ndarray], np.ndarray],
    categories: int,
    click: np.ndarray,
    weight: np.ndarray | None,
    group: np.ndarray,
    settings: dict,
) -> Predict:
    """Stops early on a tenth of the groups of training rows, and then fits that many trees on all.

    `inputs` takes the training rows' folds, and returns those rows and then the test rows. The first
    `categories` columns are categorical.
    """
    settings, size = _SETTINGS | settings, len(click)
    fold = np.random.default_rng(settings["seed"]).integers(FOLDS, size=group.max() + 1)[group]

    def dataset(rows: np.ndarray) -> lightgbm.Dataset:
        categorical = list(range(categories))
        return lightgbm.Dataset(rows, click, weight=weight, categorical_feature=categorical, params=settings)

    # The held-out rows count as test rows, or their labels would leak through the others' click rates.
    trial = dataset(inputs(np.where(fold == 0, FOLDS, fold))[:size])
    fitted, checked = (trial.subset(np.flatnonzero(part)) for part in (fold > 0, fold == 0))
    stopping = lightgbm.early_stopping(30, verbose=False)
    trees = lightgbm.train(settings, fitted, 2_000, [checked], callbacks=[stopping]).best_iteration
    rows = inputs(fold)
    model = lightgbm.train(settings, dataset(rows[:size]), trees)
    return lambda: np.asarray(model.predict(rows[size:], num_threads=1))

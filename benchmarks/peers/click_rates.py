"""Out-of-fold click rates. `fold` is below `FOLDS` on training rows, and equals it on test rows."""

import numpy as np

FOLDS, PRIOR_ROWS = 10, 5


def known_sums(key: np.ndarray, values: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """For each row, the sum of `values` over the training rows of other folds that share its key."""
    cells = (key.max() + 1) * (FOLDS + 1)
    sums = np.bincount(key * (FOLDS + 1) + fold, values * (fold < FOLDS), cells).reshape(-1, FOLDS + 1)
    return sums.sum(1)[key] - sums[key, fold]


def rate_and_count(key: np.ndarray, click: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Two columns: the smoothed click rate of each row's key, and the number of rows behind it."""
    rows, clicks = (known_sums(key, values, fold) for values in (np.ones(len(key)), click))
    return np.c_[(clicks + PRIOR_ROWS * click[fold < FOLDS].mean()) / (rows + PRIOR_ROWS), rows]

"""LightGBM on the movie data, with out-of-fold click rates of users, ads and each user's genres."""

import csv
import gzip
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.peers.click_rates import FOLDS, PRIOR_ROWS, known_sums, rate_and_count
from sightrank.evaluation import Metrics, Predictions, measure_groups

_HIDDEN_ADS = 0.2
SETTINGS = {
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


def lightgbm_metrics(movies: Path, seed: int) -> dict[str, Metrics]:
    """Trains on `train.csv.gz`, stopping early on a tenth of it, and measures on `test.csv.gz`."""
    ads = {ad["ad_id"]: ad for ad in _read(movies / "ads.csv")}
    training = _read(movies / "train.csv.gz")
    rows, random = training + _read(movies / "test.csv.gz"), np.random.default_rng(seed)
    user, ad = (np.unique([row[key] for row in rows], return_inverse=True)[1] for key in ("user_id", "ad_id"))
    click, is_test = np.array([row["click"] == "1" for row in rows]), np.arange(len(rows)) >= len(training)
    names = sorted({genre for each in ads.values() for genre in each["genres"].split("|")})

    def counted(lists: list[str]) -> np.ndarray:
        return np.array([[*map(text.split("|").count, names)] for text in lists], float)

    genres = counted([ads[row["ad_id"]]["genres"] for row in rows])
    liked = counted([row["clicked_genres"] for row in rows])
    fold = np.where(is_test, FOLDS, random.integers(FOLDS, size=len(rows)))
    rates = _rates(user, ad, genres, click, fold)
    is_new = rates[:, 3] == 0
    rates[is_new | ~is_test & (random.random(len(rows)) < _HIDDEN_ADS), 2:4] = np.nan
    year = [float(ads[row["ad_id"]]["year"] or "nan") for row in rows]
    length = [len(row["clicked_ads"].split("|")) if row["clicked_ads"] else 0 for row in rows]
    inputs = np.c_[genres, liked, (genres * liked).sum(1) / genres.sum(1), year, length, rates]

    fitted, checked = (
        lightgbm.Dataset(inputs[part], click[part]) for part in (~is_test & (fold > 0), fold == 0)
    )
    stopping = lightgbm.early_stopping(40, verbose=False)
    model = lightgbm.train(SETTINGS | {"seed": seed}, fitted, 1_000, [checked], callbacks=[stopping])
    scored = Predictions(np.asarray(model.predict(inputs)), click, np.ones(len(rows)), user, ad, is_new)
    return measure_groups(scored.where(is_test))


def _read(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _rates(
    user: np.ndarray, ad: np.ndarray, genres: np.ndarray, click: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """The user's rate and rows, the ad's, the user's rate in these genres, and its gap to their own."""
    of_user, of_ad = (rate_and_count(key, click, fold) for key in (user, ad))
    rows, clicks = (
        np.stack([known_sums(user, genre * counts, fold) for genre in genres.T], 1) for counts in (1, click)
    )
    by_genre = (clicks + PRIOR_ROWS * of_user[:, :1]) / (rows + PRIOR_ROWS)
    in_genres = (by_genre * genres).sum(1) / genres.sum(1)
    return np.c_[of_user, of_ad, in_genres, in_genres - of_user[:, 0]]

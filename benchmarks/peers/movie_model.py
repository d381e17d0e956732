"""LightGBM on the movie data, with out-of-fold click rates of users, ads and each user's genres."""

import csv
import gzip
from pathlib import Path

import numpy as np

from benchmarks.peers.boosting import boost
from benchmarks.peers.click_rates import FOLDS, PRIOR_ROWS, known_sums, rate_and_count
from sightrank.evaluation import Metrics, Predictions, measure_groups

_HIDDEN_ADS = 0.2
_SETTINGS = {"num_leaves": 15, "min_data_in_leaf": 50}
"""Of 4 to 63 leaves, and 50 or 300 rows in each, these gave the lowest log loss on held-out training rows."""


def lightgbm_metrics(movies: Path, seed: int) -> dict[str, Metrics]:
    """Trains on `train.csv.gz`, and measures on `test.csv.gz`."""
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
    year = [float(ads[row["ad_id"]]["year"] or "nan") for row in rows]
    length = [len(row["clicked_ads"].split("|")) if row["clicked_ads"] else 0 for row in rows]
    plain = np.c_[genres, liked, (genres * liked).sum(1) / genres.sum(1), year, length]
    is_hidden = ~is_test & (random.random(len(rows)) < _HIDDEN_ADS)

    def inputs(fold: np.ndarray) -> np.ndarray:
        rates = _rates(user, ad, genres, click, np.pad(fold, (0, is_test.sum()), constant_values=FOLDS))
        rates[is_hidden | (rates[:, 3] == 0), 2:4] = np.nan
        return np.c_[plain, rates]

    predict = boost(inputs, 0, click[~is_test], None, np.arange(len(training)), _SETTINGS | {"seed": seed})
    tested = (column[is_test] for column in (click, np.ones(len(rows)), user, ad, ~np.isin(ad, ad[~is_test])))
    return measure_groups(Predictions(predict(), *tested))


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

"""Finds columns that hold another model's predictions. A model that read one could never replace it."""

import re

import numpy as np

from sightrank_pipelines.draft.columns import Column
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.leaks import PAST_WORDS
from sightrank_pipelines.draft.outcomes import Outcomes

_ESTIMATE = r"(pred|preds|predict\w+|prob|proba|probability|estimated|expected|est)"
_MODEL = r"(lgb|lgbm|lightgbm|xgb|xgboost|catboost|gbdt|gbm|dnn|deepfm|model|ranker|baseline|champion)"
_NAMES = re.compile(
    rf"\b([pe] ?(ctr|cvr|cpm)|p ?click|logits?|y ?hat)\b|^(y )?{_ESTIMATE}$"
    rf"|\b{_ESTIMATE} (ctr|cvr|click)|\b(ctr|cvr|click) (model|score|{_ESTIMATE})\b"
    rf"|\b{_MODEL} (v\d+ )?(score|output|ctr|{_ESTIMATE})\b"
)
_REASON = "another model's prediction, which every request would then have to bring"
_MIN_VALUES, _MIN_CLICKS = 100, 30


def by_name(column: Column) -> Guess | None:
    is_figure = column.is_numeric and not column.is_whole
    return Guess(column.name, _REASON) if is_figure and _NAMES.search(" ".join(column.name_words)) else None


def prediction(column: Column, outcomes: Outcomes) -> Guess | None:
    """Knows a column of the log by its name, or because its values are each row's chance of a click."""
    if named := by_name(column):
        return named
    if column.mentions(f"ctr|rate|{PAST_WORDS}") or not _is_calibrated(column, outcomes):
        return None
    return Guess(column.name, f"it looks like {_REASON}; add it if it is not", sure=False)


def _is_calibrated(column: Column, outcomes: Outcomes) -> bool:
    """Whether the values add up to the clicks in both their halves, whose click rates clearly differ."""
    if not column.is_numeric or len(column.values) < _MIN_VALUES:
        return False
    known = np.isfinite(column.numbers)
    values, click, weight = column.numbers[known], outcomes.click[known], outcomes.weight[known]
    if values.min() <= 0 or values.max() >= 1:
        return False
    half = (values > np.median(values)).astype(int)
    expected, clicks = (np.bincount(half, weight * each, 2) for each in (values, click))
    fits = np.abs(clicks - expected) <= 0.15 * expected + 2 * np.sqrt(expected)
    return bool(fits.all() and clicks[1] >= max(_MIN_CLICKS, clicks[0] + 3 * np.sqrt(clicks.sum())))

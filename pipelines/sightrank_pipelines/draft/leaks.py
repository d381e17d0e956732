"""Finds columns that give the label away. A model that read one would validate well and serve badly."""

import math

import numpy as np

from sightrank.arrays import Array
from sightrank.evaluation import Predictions, auc
from sightrank_pipelines.draft.columns import Column
from sightrank_pipelines.draft.guess import Guess

_CERTAIN_AUC, _SUSPECT_AUC = 0.99, 0.95
_CHANCE = 1e-5
_MIN_OF_EACH_LABEL = 10


def leak(column: Column, click: Array, ads: Column) -> Guess | None:
    if min(click.sum(), (~click).sum()) < _MIN_OF_EACH_LABEL:
        return None
    if _names_the_clicked_ad(column, click, ads):
        return Guess(column.name, "it leaks the label: on a click it already lists the row's own ad")
    if _is_set_only_for(column, click):
        return Guess(column.name, "it leaks the label: it is set only on clicks")
    if (alone := _auc_alone(column, click)) >= _SUSPECT_AUC:
        reason = f"it leaks the label: alone it has an AUC of {alone:.3f}"
        sure = alone >= _CERTAIN_AUC
        advice = "" if sure else "; add it if it is known before the ad is shown"
        return Guess(column.name, reason + advice, sure)
    return None


def _is_set_only_for(column: Column, click: Array) -> bool:
    """Whether non-clicks all have one value, such as blank or 0, as with a charge or a conversion."""
    codes = np.where(column.numbers == 0, -1, column.codes) + 1
    is_set = codes != np.bincount(codes[~click]).argmax()
    on_clicks = int((is_set & click).sum())
    return bool(on_clicks >= 0.95 * is_set.sum() and on_clicks * math.log(click.mean()) < math.log(_CHANCE))


def _names_the_clicked_ad(column: Column, click: Array, ads: Column) -> bool:
    lists = [*(f"|{value}|" for value in column.values), ""]
    ad_ids = [*(f"|{ad}|" for ad in ads.values), "\0"]
    pairs = zip(column.codes.tolist(), ads.codes.tolist(), strict=True)
    listed = np.array([ad_ids[ad] in lists[code] for code, ad in pairs])
    return bool(listed[click].mean() >= 0.9 and listed[~click].mean() <= listed[click].mean() - 0.3)


def _auc_alone(column: Column, click: Array) -> float:
    """The best AUC of the column alone: as a number, or by its values' click rates in the other half."""
    codes, half = column.codes + 1, np.random.default_rng(0).integers(2, size=len(click))
    shown, clicks = np.zeros((2, 2, len(column.values) + 1))
    np.add.at(shown, (half, codes), 1)
    np.add.at(clicks, (half, codes), click)
    scores = [(clicks[1 - half, codes] + click.mean()) / (shown[1 - half, codes] + 1)]
    if column.is_numeric:
        scores += [np.nan_to_num(sign * column.numbers, nan=-np.inf) for sign in (1, -1)]
    ones = np.ones(len(click))
    return max(auc(Predictions(score, click, ones, ones, ones, ones)) or 0.5 for score in scores)

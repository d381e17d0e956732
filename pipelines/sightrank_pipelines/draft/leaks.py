"""Finds columns that give the label away. A model that read one would validate well and serve badly."""

import math

import numpy as np

from sightrank.arrays import Array
from sightrank.evaluation import Predictions, auc
from sightrank_pipelines.draft.columns import MOSTLY, Column
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.hindsight import beats_chance
from sightrank_pipelines.draft.outcomes import Outcomes

_CERTAIN_AUC, _SUSPECT_AUC = 0.99, 0.95
_CHANCE = 1e-5
_MIN_OF_EACH_LABEL = 10
_SUSPECT_CORRELATION = 0.8

PAST_WORDS = r"past|prev|previous|prior|before|lag\d*|lagged|yesterday|hist|historic|historical"
_RESULT_WORDS = (
    "[eav]?(ctr|cp[acilmv])|cvr|roas|roi|acos|rate|share|costs?|spend|spent|revenue|sales|profit|clicks|taps|"
    "conv|conversions?|orders|purchases|installs|leads|results|interactions|engagements?|sessions|bounces|"
    "impr|impressions|views|reach|frequency|avg"
)
_SETTING_WORDS = "max|target|bid|budget|goal|cap|id|type"
_FIGURE = r"^([A-Z]{0,3}\W*\d[\d.,\s]*\W*[A-Z]{0,3}|\W+)$"
"""A number as a report prints it: `1,234.50`, `3.1%`, `$0.42`, `< 10%`, or dashes for none."""


def leak(column: Column, outcomes: Outcomes, ads: Column) -> Guess | None:
    if outcomes.is_report and (result := _result(column, outcomes, ads)):
        return result
    clicks, shown = outcomes.rows.clicks.sum(), outcomes.rows.shown.sum()
    if min(clicks, shown - clicks) < _MIN_OF_EACH_LABEL:
        return None
    if (clicked := outcomes.click > 0).sum() <= len(clicked) - _MIN_OF_EACH_LABEL:
        if _names_the_clicked_ad(column, clicked, ads):
            return Guess(column.name, "it leaks the label: on a click it already lists the row's own ad")
        if _is_set_only_for(column, outcomes):
            return Guess(column.name, "it leaks the label: it is set only on clicks")
    if (alone := _auc_alone(column, outcomes)) >= _SUSPECT_AUC:
        reason = f"it leaks the label: alone it has an AUC of {alone:.3f}"
        sure = alone >= _CERTAIN_AUC
        advice = "" if sure else "; add it if it is known before the ad is shown"
        return Guess(column.name, reason + advice, sure)
    return None


def _result(column: Column, outcomes: Outcomes, ads: Column) -> Guess | None:
    """Finds the figures that a report measures beside the clicks, such as their rate and their cost."""
    reason = "it leaks the label: a report measures it along with the clicks"
    is_figure = len(column.values) > 1 and (column.is_numeric or column.share_matching(_FIGURE) >= MOSTLY)
    if not is_figure:
        return None
    if column.is_numeric and beats_chance(column.numbers, outcomes.rows):
        return Guess(column.name, "it leaks the label: it is computed from the row's clicks")
    if column.mentions(f"{PAST_WORDS}|{_SETTING_WORDS}"):
        return None
    is_the_ads = column.is_fixed_by(ads)
    if column.mentions(_RESULT_WORDS) and not is_the_ads:
        return Guess(column.name, reason)
    is_percentage = column.share_matching("%$") > 0.5
    grows = (
        column.is_numeric and _rank_correlation(column.numbers, outcomes.rows.clicks) > _SUSPECT_CORRELATION
    )
    if column.mentions(_RESULT_WORDS) or (not is_the_ads and (is_percentage or grows)):
        return Guess(column.name, f"{reason}; add it if it is known before the ad is shown", sure=False)
    return None


def _rank_correlation(numbers: Array, clicks: Array) -> float:
    known = np.isfinite(numbers)
    ranks = [np.searchsorted(np.sort(values), values) for values in (numbers[known], clicks[known])]
    return (
        float(np.corrcoef(ranks[0], ranks[1])[0, 1]) if known.sum() >= 20 and all(map(np.any, ranks)) else 0.0
    )


def _is_set_only_for(column: Column, outcomes: Outcomes) -> bool:
    """Whether rows without clicks all have one value, such as blank or 0, as with a charge."""
    clicked, shown = outcomes.click > 0, outcomes.rows.shown
    codes = np.where(column.numbers == 0, -1, column.codes) + 1
    is_set = codes != np.bincount(codes[~clicked]).argmax()
    # A report's large rows all have clicks, so only its small ones can show that a value needs one.
    rate = outcomes.rows.clicks.sum() / shown.sum()
    by_chance = 1 - (1 - rate) ** shown
    is_set &= (shown > 0) & (by_chance <= max(0.5, rate + 1e-9))
    on_clicks = is_set & clicked
    return bool(
        on_clicks.sum() >= 0.95 * is_set.sum() and np.log(by_chance[on_clicks]).sum() < math.log(_CHANCE)
    )


def _names_the_clicked_ad(column: Column, click: Array, ads: Column) -> bool:
    lists = [*(f"|{value}|" for value in column.values), ""]
    ad_ids = [*(f"|{ad}|" for ad in ads.values), "\0"]
    pairs = zip(column.codes.tolist(), ads.codes.tolist(), strict=True)
    listed = np.array([ad_ids[ad] in lists[code] for code, ad in pairs])
    return bool(listed[click].mean() >= 0.9 and listed[~click].mean() <= listed[click].mean() - 0.3)


def _auc_alone(column: Column, outcomes: Outcomes) -> float:
    """The best AUC of the column alone: as a number, or by its values' click rates in the other half."""
    click, weight = outcomes.click, outcomes.weight
    codes, half = column.codes + 1, np.random.default_rng(0).integers(2, size=len(click))
    shown, clicks = np.zeros((2, 2, len(column.values) + 1))
    np.add.at(shown, (half, codes), weight)
    np.add.at(clicks, (half, codes), weight * click)
    prior = weight.sum() / outcomes.rows.shown.sum() or 1
    scores = [(clicks[1 - half, codes] + prior * outcomes.rate) / (shown[1 - half, codes] + prior)]
    if column.is_numeric:
        scores += [np.nan_to_num(sign * column.numbers, nan=-np.inf) for sign in (1, -1)]
    ones = np.ones(len(click))
    return max(auc(Predictions(score, click, weight, ones, ones, ones)) or 0.5 for score in scores)

"""Verdicts on a labelled log: whether a model beats a baseline, and where it is miscalibrated.

Their intervals treat a user as the unit. The impressions of rows without a user count as independent.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

import msgspec
import numpy as np

from sightrank.arrays import Array
from sightrank.estimate import Estimate
from sightrank.evaluation import Metrics, Predictions, measure

Verdict = Literal["better", "worse", "mixed", "undecided"]
Miscalibration = Literal["too high", "too low"]

_ERROR_RATE = 0.05
_MIN_UNITS = 10
"""An interval needs this many users, clicks and non-clicks."""
_ROUNDING = 1e-6
"""The least margin, since a model's own predictions come back from a file rounded."""
_NAMED_VALUES = 3


class Difference(TypedDict):
    """The model's figure less the baseline's, with a 95% interval if there are rows enough."""

    value: float
    low: float | None
    high: float | None


class BaselineComparison(TypedDict):
    """`metrics` are the baseline's, and `model_metrics` the model's on the rows that have a baseline."""

    column: str
    verdict: Verdict
    summary: str
    logloss_difference: Difference
    auc_difference: Difference | None
    metrics: Metrics
    model_metrics: Metrics


class ValueMetrics(Metrics):
    miscalibrated: Miscalibration | None


class Breakdown(TypedDict):
    """The metrics for each value of a column."""

    column: str
    summary: str
    values: dict[str, ValueMetrics]


class Evaluation(TypedDict):
    """Metrics for all, old and new ads, and the verdicts that were asked for."""

    all: Metrics
    old: Metrics
    new: Metrics
    baseline: NotRequired[BaselineComparison]
    by: NotRequired[Breakdown]


class Sample(NamedTuple):
    """Predictions, with the clicks and non-clicks that each row holds, and what one click there weighs."""

    rows: Predictions
    clicks: Array
    others: Array
    click_weight: Array

    def where(self, chosen: Array) -> "Sample":
        return Sample(self.rows.where(chosen), *(column[chosen] for column in self[1:]))

    def variance(self, of_click: Array, of_other: Array) -> tuple[float, float]:
        """The variance of a weighted sum of these centred terms, and the number of units behind it."""
        rows, named = self.rows, self.rows.user >= 0
        clicked, passed = rows.weight * rows.click * of_click, rows.weight * (1 - rows.click) * of_other
        users = np.unique(rows.user[named], return_inverse=True)[1]
        by_user = np.bincount(users, (clicked + passed)[named])
        alone = clicked**2 / np.maximum(self.clicks, 1) + passed**2 / np.maximum(self.others, 1)
        units = len(by_user) + (self.clicks + self.others)[~named].sum()
        return float(by_user @ by_user + alone[~named].sum()), float(units)

    def estimate(self, value: float, of_click: Array, of_other: Array) -> Estimate:
        """Adds an interval, given how much a unit of each row's weight moves the value."""
        variance, units = self.variance(of_click, of_other)
        if min(units, self.clicks.sum(), self.others.sum()) < _MIN_UNITS:
            return Estimate(value)
        z = NormalDist().inv_cdf(1 - _ERROR_RATE / 2)
        student = z + (z**3 + z) / (4 * (units - 2))  # close to Student's t
        margin = max(student * math.sqrt(variance * units / (units - 1)), _ROUNDING)
        return Estimate(value, value - margin, value + margin)


def compare_with_baseline(sample: Sample, baseline: Array, column: str) -> BaselineComparison:
    """The verdict goes by log loss, and is `mixed` if AUC clearly says the opposite."""
    theirs = sample.rows._replace(pctr=baseline)
    loss, area = _loss_difference(sample, theirs), _auc_difference(sample, theirs)
    by_loss = -np.sign(loss.value) * loss.excludes(0)
    by_area = np.sign(area.value) * area.excludes(0) if area else 0
    verdict: Verdict = "undecided"
    if by_loss * by_area < 0:
        verdict = "mixed"
    elif by_loss:
        verdict = "better" if by_loss > 0 else "worse"
    ranks = "better" if by_area > 0 else "worse"
    if loss.low is None:
        opening = f"This log has too few users or clicks to compare the model with {column}"
    elif verdict == "mixed":
        opening = f"The model ranks {ranks} than {column}, yet its log loss says the opposite"
    elif verdict != "undecided":
        opening = f"The model is {verdict} than {column}"
    elif by_area:
        opening = f"The model ranks {ranks} than {column}, with no clear difference in log loss"
    else:
        opening = f"This log shows no clear difference between the model and {column}"
    of_area = f", and AUC by {area.written('+.4f')}" if area else ""
    return BaselineComparison(
        column=column,
        verdict=verdict,
        summary=f"{opening}: log loss differs by {loss.written('+.3g')}{of_area}.",
        logloss_difference=_plain(loss),
        auc_difference=_plain(area) if area else None,
        metrics=measure(theirs),
        model_metrics=measure(sample.rows),
    )


def _plain(estimate: Estimate) -> Difference:
    return cast(Difference, msgspec.structs.asdict(estimate))


def _loss_difference(sample: Sample, theirs: Predictions) -> Estimate:
    ours, total = sample.rows, theirs.weight.sum()
    mean = float(ours.weight @ (ours.losses - theirs.losses) / total)
    gaps = (a - b for a, b in zip(ours.losses_by_label(), theirs.losses_by_label(), strict=True))
    return sample.estimate(mean, *((gap - mean) / total for gap in gaps))


def _auc_difference(sample: Sample, theirs: Predictions) -> Estimate | None:
    """DeLong's paired test, with Obuchowski's sums over clusters."""
    clicked, passed = theirs.weight * theirs.click, theirs.weight * (1 - theirs.click)
    if not (clicked.any() and passed.any()):
        return None
    ours_beaten, ours_under = _shares_below(sample.rows.pctr, passed, clicked)
    theirs_beaten, theirs_under = _shares_below(theirs.pctr, passed, clicked)
    of_click, of_other = ours_beaten - theirs_beaten, theirs_under - ours_under
    mean = float(np.average(of_click, weights=clicked))
    return sample.estimate(mean, (of_click - mean) / clicked.sum(), (of_other - mean) / passed.sum())


def _shares_below(pctr: Array, *weights: Array) -> list[Array]:
    """For each row, the share of each kind of weight that has a lower pCTR. Ties count half."""
    ranks = np.unique(pctr, return_inverse=True)[1]
    sums = (np.bincount(ranks, weight) for weight in weights)
    return [((tied.cumsum() - tied / 2) / tied.sum())[ranks] for tied in sums]


def break_down(sample: Sample, groups: Array, names: Sequence[str], column: str) -> Breakdown:
    """`groups` has each row's place among the `names`. Chance marks any value at most 5% of the time."""
    z = NormalDist().inv_cdf(1 - _ERROR_RATE / 2 / len(names))
    places = np.split(groups.argsort(kind="stable"), np.bincount(groups, minlength=len(names)).cumsum()[:-1])
    values, surplus = dict[str, ValueMetrics](), dict[str, float]()
    for name, part in zip(names, map(sample.where, places), strict=True):
        values[name] = ValueMetrics(**measure(part.rows), miscalibrated=_miscalibration(part, z))
        if values[name]["miscalibrated"]:
            surplus[name] = abs(part.rows.expected_clicks - part.rows.clicks)
    if not surplus:
        return Breakdown(
            column=column, summary=f"No value of {column} is clearly miscalibrated.", values=values
        )
    worst = sorted(surplus, key=surplus.__getitem__, reverse=True)[:_NAMED_VALUES]
    ratios = {name: values[name]["calibration"] for name in worst}
    listed = ", ".join(
        f"{name!r} ({f'{ratio:.2f}' if ratio else 'no clicks'})" for name, ratio in ratios.items()
    )
    rest = f", and {len(surplus) - len(worst):,} more" if len(surplus) > len(worst) else ""
    summary = f"Predicted over observed clicks is clearly off where {column} is {listed}{rest}."
    return Breakdown(column=column, summary=summary, values=values)


def _miscalibration(sample: Sample, z: float) -> Miscalibration | None:
    """Takes the larger of the users' scatter and what chance alone gives, which holds for few clicks too."""
    rows = sample.rows
    expected, observed = rows.expected_clicks, rows.clicks
    fitted = rows.pctr * observed / expected
    scatter, _ = sample.variance(1 - fitted, -fitted)
    chance = (sample.click_weight * rows.weight) @ (rows.pctr * (1 - rows.pctr))
    if abs(expected - observed) <= z * math.sqrt(max(scatter, chance * max(observed / expected, 1))):
        return None
    return "too high" if expected > observed else "too low"

"""Intervals for the differences between models. Ads are resampled whole, since an ad's rows err together."""

import math
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from sightrank.arrays import Array
from sightrank.evaluation import Metrics, Predictions, auc_by_weights, measure_groups

_RESAMPLES = 400

Statistic = Callable[[Array], float | None]
"""A metric of some rows, as a function of their weights."""


class Change(TypedDict):
    """Relative to the baseline, with a 95% interval."""

    value: float
    low: float
    high: float


class Row(TypedDict):
    """`changes` has `new_auc`, `old_auc` and `logloss`: None for the baseline, or where rows are too few."""

    variant: str
    metrics: dict[str, Metrics]
    changes: dict[str, Change | None]


def paired_rows(variants: dict[str, Predictions]) -> list[Row]:
    """Compares each variant with the first. All must have scored the same rows."""
    baseline = next(iter(variants.values()))

    def changes(rows: Predictions) -> dict[str, Change | None]:
        def change(group: str, of: Callable[[Predictions], Statistic]) -> Change | None:
            return None if rows is baseline else _change(rows.groups()[group], baseline.groups()[group], of)

        aucs = {f"{group}_auc": change(group, auc_by_weights) for group in ("new", "old")}
        return aucs | {"logloss": change("all", _log_loss)}

    return [
        Row(variant=name, metrics=measure_groups(rows), changes=changes(rows))
        for name, rows in variants.items()
    ]


def _change(
    rows: Predictions, baseline: Predictions, of: Callable[[Predictions], Statistic]
) -> Change | None:
    ads, places = np.unique(rows.ad, return_inverse=True)
    if len(ads) < 2 or (rows.click == 1).all() or not rows.click.any():
        return None
    ours, theirs, random = of(rows), of(baseline), np.random.default_rng(0)

    def change(counts: Array) -> float:
        weights = counts[places] * rows.weight
        return (ours(weights) or 0.0) / (theirs(weights) or math.nan) - 1

    # A Bayesian bootstrap: no ad's weight is ever zero, so every resample has both labels.
    resampled = [change(random.exponential(size=len(ads))) for _ in range(_RESAMPLES)]
    if not np.isfinite(resampled).all():
        return None
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Change(value=change(np.ones(len(ads))), low=low, high=high)


def _log_loss(rows: Predictions) -> Statistic:
    losses = rows.losses
    return lambda weights: float(np.average(losses, weights=weights))

"""Intervals for the differences between models. Ads are resampled whole, since an ad's rows err together."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from sightrank.arrays import Array
from sightrank.evaluation import Metrics, Predictions, measure_groups

_RESAMPLES = 400

Statistic = Callable[[Array], float]
"""Of rows that are counted these many times each."""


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
    """All must have scored the same rows. The first is the baseline."""
    baseline = next(iter(variants.values()))

    def changes(rows: Predictions) -> dict[str, Change | None]:
        measures = {"new_auc": ("new", _auc), "old_auc": ("old", _auc), "logloss": ("all", _log_loss)}
        return {
            name: None if rows is baseline else _change(rows.groups()[group], baseline.groups()[group], of)
            for name, (group, of) in measures.items()
        }

    return [
        Row(variant=name, metrics=measure_groups(rows), changes=changes(rows))
        for name, rows in variants.items()
    ]


def _change(
    rows: Predictions, baseline: Predictions, of: Callable[[Predictions], Statistic]
) -> Change | None:
    ads, places = np.unique(rows.ad, return_inverse=True)
    if len(ads) < 2 or rows.click.all() or not rows.click.any():
        return None
    ours, theirs, random = of(rows), of(baseline), np.random.default_rng(0)

    def change(counts: Array) -> float:
        return ours(counts[places]) / theirs(counts[places]) - 1

    # A Bayesian bootstrap: no ad's weight is ever zero, so every resample has both labels.
    with np.errstate(divide="ignore", invalid="ignore"):
        resampled = [change(random.exponential(size=len(ads))) for _ in range(_RESAMPLES)]
    if not np.isfinite(resampled).all():
        return None
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Change(value=float(change(np.ones(len(ads)))), low=low, high=high)


def _auc(rows: Predictions) -> Statistic:
    """Sorts once, where `evaluation.auc` would for each resample."""
    levels = np.unique(rows.pctr, return_inverse=True)[1]

    def auc(counts: Array) -> float:
        clicks, others = (
            np.bincount(levels, counts * rows.weight * kind) for kind in (rows.click, ~rows.click)
        )
        share: float = clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum())
        return share

    return auc


def _log_loss(rows: Predictions) -> Statistic:
    losses = rows.losses
    return lambda counts: float(np.average(losses, weights=counts * rows.weight))

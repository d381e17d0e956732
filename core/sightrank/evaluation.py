"""Metrics of weighted predictions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from sightrank.arrays import Array

Z_95 = 1.96


class Metrics(TypedDict):
    """A metric is None if the rows cannot give it, such as AUC without both clicks and non-clicks.

    A margin is half of a 95% interval, if impressions are independent.
    """

    rows: int
    clicks: int
    auc: float | None
    gauc: float | None
    logloss: float | None
    calibration: float | None
    auc_margin: float | None
    logloss_margin: float | None
    calibration_margin: float | None


class Predictions(NamedTuple):
    """One entry for each row. `click` is the share of its `weight` that was clicked.

    `user` and `ad` are arbitrary numbers; a row without a user has -1.
    """

    pctr: Array
    click: Array
    weight: Array
    user: Array
    ad: Array
    is_new: Array

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if not parts:
            return cls(*(np.zeros(0, kind) for kind in (float, float, float, int, int, bool)))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: Array) -> "Predictions":
        return Predictions(*(column[chosen] for column in self))

    def groups(self) -> dict[str, "Predictions"]:
        return {"all": self, "old": self.where(~self.is_new), "new": self.where(self.is_new)}

    @property
    def losses(self) -> Array:
        """Each row's mean log loss."""
        return self.loss_moment(1)

    def losses_by_label(self) -> list[Array]:
        """Each row's log loss for a click, and for a non-click."""
        return [-np.log(np.maximum(chance, 1e-15)) for chance in (self.pctr, 1 - self.pctr)]

    def loss_moment(self, power: int) -> Array:
        if_clicked, if_not = (losses**power for losses in self.losses_by_label())
        moments: Array = self.click * if_clicked + (1 - self.click) * if_not
        return moments

    @property
    def clicks(self) -> float:
        return float(self.weight @ self.click)

    @property
    def expected_clicks(self) -> float:
        return float(self.weight @ self.pctr)


def unsampled(click: Array, weight: Array, rate: Array | float) -> tuple[Array, Array]:
    """The click shares and weights of rows whose non-clicks were kept at `rate`, as if all had been kept."""
    growth = click + (1 - click) / np.asarray(rate, np.float64)
    return click / growth, weight * growth


def measure(rows: Predictions) -> Metrics:
    clicks, shown, known = rows.clicks, float(rows.weight.sum()), rows.where(rows.user >= 0)
    area, loss = auc(rows), float(rows.weight @ rows.losses) / (shown or 1)
    loss_variance = max(float(rows.weight @ rows.loss_moment(2)) / (shown or 1) - loss**2, 0)
    ratio = rows.expected_clicks / clicks if clicks else None
    return Metrics(
        rows=len(rows.pctr),
        clicks=round(clicks),
        auc=area,
        gauc=auc_by_weights(known, known.user)(known.weight),
        logloss=loss if shown else None,
        calibration=ratio,
        auc_margin=None if area is None else Z_95 * _auc_error(area, clicks, shown - clicks),
        logloss_margin=Z_95 * math.sqrt(loss_variance / shown) if clicks else None,
        calibration_margin=ratio and Z_95 * ratio * math.sqrt(max(1 / clicks - 1 / shown, 0)),
    )


def _auc_error(area: float, clicks: float, others: float) -> float:
    """Hanley and McNeil's standard error."""
    from_clicks, from_others = area / (2 - area) - area**2, 2 * area**2 / (1 + area) - area**2
    return math.sqrt(
        max(area * (1 - area) / (clicks * others) + from_clicks / others + from_others / clicks, 0)
    )


def loss_gap(ours: Predictions, theirs: Predictions, clusters: Array) -> tuple[float, float]:
    """How much higher our log loss is, as a share of theirs, and its standard error over these clusters."""
    gaps, total = ours.losses - theirs.losses, float(theirs.weight @ theirs.losses)
    centred = np.bincount(clusters, ours.weight * (gaps - np.average(gaps, weights=ours.weight)))
    return float(ours.weight @ gaps) / total, math.sqrt(centred @ centred) / total


def measure_groups(rows: Predictions) -> dict[str, Metrics]:
    return {name: measure(group) for name, group in rows.groups().items()}


def auc(rows: Predictions) -> float | None:
    return auc_by_weights(rows)(rows.weight)


def auc_by_weights(rows: Predictions, group: Array | None = None) -> Callable[[Array], float | None]:
    """Sorts the rows once, and returns their AUC as a function of their weights, for resampling.

    Ties count half. With groups it is the weighted mean of the AUCs of those that have both labels.
    """
    if not len(rows.pctr):
        return lambda weight: None
    group = np.zeros(len(rows.pctr), np.int8) if group is None else group
    order = np.lexsort((rows.pctr, group))
    group, pctr, click = group[order], rows.pctr[order], rows.click[order]
    opens_group = np.r_[True, group[1:] != group[:-1]]
    ties = np.flatnonzero(opens_group | np.r_[True, pctr[1:] != pctr[:-1]])
    starts = np.flatnonzero(opens_group[ties])

    def of(weight: Array) -> float | None:
        clicks, others = (np.add.reduceat(weight[order] * share, ties) for share in (click, 1 - click))
        below = others.cumsum() - others
        below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
        ordered_pairs = np.add.reduceat(clicks * (below + others / 2), starts)
        clicks, others = np.add.reduceat(clicks, starts), np.add.reduceat(others, starts)
        if not (both := clicks * others > 0).any():
            return None
        pairs, sizes = (clicks * others)[both], (clicks + others)[both]
        return float(np.average(ordered_pairs[both] / pairs, weights=sizes))

    return of

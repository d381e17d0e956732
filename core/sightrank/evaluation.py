"""Metrics of predictions. Where non-clicks were sampled, each kept one has the weight `1 / rate`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from sightrank.arrays import Array


class Metrics(TypedDict):
    """A metric is None if the rows cannot give it, such as AUC without both clicks and non-clicks."""

    rows: int
    auc: float | None
    gauc: float | None
    logloss: float | None
    calibration: float | None


class Predictions(NamedTuple):
    """One entry for each row. `user` and `ad` are arbitrary numbers; a row without a user has -1."""

    pctr: Array
    click: Array
    weight: Array
    user: Array
    ad: Array
    is_new: Array

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if not parts:
            return cls(*(np.zeros(0, kind) for kind in (float, bool, float, int, int, bool)))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: Array) -> "Predictions":
        return Predictions(*(column[chosen] for column in self))

    def groups(self) -> dict[str, "Predictions"]:
        return {"all": self, "old": self.where(~self.is_new), "new": self.where(self.is_new)}

    @property
    def losses(self) -> Array:
        losses: Array = -np.log(np.maximum(np.where(self.click, self.pctr, 1 - self.pctr), 1e-15))
        return losses


def sampling_weights(click: Array, rate: Array | float) -> Array:
    return np.where(click, 1.0, 1 / np.asarray(rate, np.float64))


def measure(rows: Predictions) -> Metrics:
    if not len(rows.pctr):
        return Metrics(rows=0, auc=None, gauc=None, logloss=None, calibration=None)
    clicks, known = rows.weight[rows.click].sum(), rows.where(rows.user >= 0)
    return Metrics(
        rows=len(rows.pctr),
        auc=auc(rows),
        gauc=auc_by_weights(known, known.user)(known.weight),
        logloss=float(np.average(rows.losses, weights=rows.weight)),
        calibration=float(rows.pctr @ rows.weight / clicks) if clicks else None,
    )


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
        clicks, others = (np.add.reduceat(weight[order] * label, ties) for label in (click, ~click))
        below = others.cumsum() - others
        below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
        ordered_pairs = np.add.reduceat(clicks * (below + others / 2), starts)
        clicks, others = np.add.reduceat(clicks, starts), np.add.reduceat(others, starts)
        if not (both := clicks * others > 0).any():
            return None
        pairs, sizes = (clicks * others)[both], (clicks + others)[both]
        return float(np.average(ordered_pairs[both] / pairs, weights=sizes))

    return of

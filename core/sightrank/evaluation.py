"""How good predictions are. A kept non-click stands for `1 / rate` of them in every measure."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from sightrank.arrays import Array


class Metrics(TypedDict):
    """A measure is None where the rows cannot give it, as AUC without both clicks and non-clicks."""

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
        gauc=_mean_auc(known, known.user),
        logloss=float(np.average(rows.losses, weights=rows.weight)),
        calibration=float(rows.pctr @ rows.weight / clicks) if clicks else None,
    )


def measure_groups(rows: Predictions) -> dict[str, Metrics]:
    return {name: measure(group) for name, group in rows.groups().items()}


def auc(rows: Predictions) -> float | None:
    return _mean_auc(rows, np.zeros(len(rows.pctr), np.int8))


def _mean_auc(rows: Predictions, group: Array) -> float | None:
    """Each group's AUC, with ties counted half, averaged by rows over the groups with both labels."""
    if not len(group):
        return None
    order = np.lexsort((rows.pctr, group))
    group, pctr, click, weight = group[order], rows.pctr[order], rows.click[order], rows.weight[order]
    opens_group = np.r_[True, group[1:] != group[:-1]]
    ties = np.flatnonzero(opens_group | np.r_[True, pctr[1:] != pctr[:-1]])
    clicks, others = np.add.reduceat(weight * click, ties), np.add.reduceat(weight * ~click, ties)
    starts = np.flatnonzero(opens_group[ties])
    below = others.cumsum() - others
    below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
    ordered_pairs = np.add.reduceat(clicks * (below + others / 2), starts)
    clicks, others = np.add.reduceat(clicks, starts), np.add.reduceat(others, starts)
    if not (both := clicks * others > 0).any():
        return None
    return float(np.average(ordered_pairs[both] / (clicks * others)[both], weights=(clicks + others)[both]))

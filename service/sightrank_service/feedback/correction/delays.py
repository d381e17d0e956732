"""Learns how long clicks take to arrive, so that a young impression counts only for those that are due."""

from collections.abc import Sequence

import numpy as np

from sightrank.arrays import Array
from sightrank_service.feedback.correction.cohorts import DELAY_EDGES, Cohort, fading

_PRIOR_CLICKS = 0.5
_LATEST_BINS = 16
"""These span the last three quarters of the longest delay that could have been seen."""


class Delays:
    """Divides each bin's clicks by the expected clicks that are old enough to have reached that delay."""

    def __init__(self, cohorts: Sequence[Cohort], now: float, window_seconds: float) -> None:
        self._edges = np.append(DELAY_EDGES[window_seconds > DELAY_EDGES], window_seconds)
        ages, bins = np.array([now - cohort.time for cohort in cohorts]), len(self._edges) - 1
        weights = fading(ages)
        reached = ((ages[:, None] - self._edges[:-1]) / np.diff(self._edges)).clip(0, 1)
        reached[:, 0] = 1  # a click that comes with its impression is there at once
        exposure = (weights * [max(cohort.expected.sum(), 0) for cohort in cohorts]) @ reached
        clicks, seen = weights @ [cohort.delays[:bins] for cohort in cohorts], reached.max(0)
        self._clicks = clicks
        rates = (clicks + _PRIOR_CLICKS / bins) / (exposure + _PRIOR_CLICKS)
        total = rates.sum() if seen[-1] == 1 else rates @ seen + _still_to_come(clicks, rates, seen)
        self._shares = rates.cumsum() / total

    @property
    def usual_seconds(self) -> float:
        """How long nine clicks in ten take, of those that have come. It is 0 if they come at once."""
        slow = int(self._clicks.cumsum().searchsorted(0.9 * self._clicks.sum()))
        return float(self._edges[slow + 1]) if slow else 0.0

    def due(self, ages: Array) -> Array:
        """The share of an impression's clicks that have arrived by each age."""
        shares: Array = np.interp(ages, self._edges[1:], self._shares)
        return shares


def _still_to_come(clicks: Array, rates: Array, seen: Array) -> float:
    """Until a whole window has passed, what is missing of the expected clicks may only be late.

    That is believed while there are few clicks, or while the longest delays seen so far still bring some.
    """
    reached = np.count_nonzero(seen)
    latest = clicks[max(reached - _LATEST_BINS, 0) :].sum()
    belief = min(4 * (latest + 1) / (clicks.sum() + 1), 1)
    return float(belief * max(1 - rates @ seen, 0))

"""Learns how long clicks take to arrive, so that a young impression counts only for those that are due."""

from collections.abc import Sequence

import numpy as np

from sightrank.arrays import Array
from sightrank_service.feedback.correction.cohorts import DELAY_EDGES, Cohort, fading

_PRIOR_CLICKS = 0.5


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
        rates = (clicks + _PRIOR_CLICKS / bins) / (exposure + _PRIOR_CLICKS)
        # Until a whole window has passed, the clicks that are missing may still be on their way.
        total = rates.sum() if seen[-1] == 1 else max(rates @ seen, 1)
        self._shares = rates.cumsum() / total

    def due(self, ages: Array) -> Array:
        """The share of an impression's clicks that have arrived by each age."""
        shares: Array = np.interp(ages, self._edges[1:], self._shares)
        return shares

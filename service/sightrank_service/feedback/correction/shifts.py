"""Finds the shifts in clicks that are common to all ads, as when a tracker stops or counts twice.

Each ad's clicks are compared with what its own earlier evidence predicts. Good ads win more auctions, and
so the winners get more clicks than the model expects; against their corrected rates they do not.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array

_PERIOD_CLICKS = 25
_LEAST_SURE, _MOST_SURE = 3, 12
"""How many clicks an ad's rate is taken to rest on. Both are low, so that a few ads cannot pass for all."""
_LOOK_AHEAD = (1, 2, 4, 8)
"""A shift too small to show in one period may show in this many together."""
_STANDARD_ERRORS = 3.5
_LEAST_SHIFT = 1.25
_STOPPED, _HIGHEST = 1e-4, 1e3


class _Period(NamedTuple):
    """An entry for each ad that was shown. An ad's clicks have a negative binomial distribution."""

    clicks: Array
    predicted: Array
    sureness: Array

    def _scores(self, shift: float) -> tuple[Array, Array]:
        """How much each ad speaks for a larger shift, and that figure's variance. Outliers are cut."""
        mean = shift * self.predicted
        weights = self.sureness / (self.sureness + mean)
        return weights * np.minimum(self.clicks - mean, 3 * np.sqrt(mean / weights) + 1), weights * mean

    def surprise(self, shift: float) -> float:
        """How far off a shift is, in standard errors, without the one ad that speaks most against it."""
        scores, variances = self._scores(shift)
        worst = (scores * np.sign(scores.sum())).argmax()
        return float(abs(scores.sum() - scores[worst]) / math.sqrt(variances.sum() - variances[worst] + 1))

    def new_shift(self, usual: set[float]) -> float:
        """The likeliest shift, if the clicks clearly reject the usual ones. Otherwise 1."""
        if not self.clicks.any() and self.predicted.sum() - self.predicted.max() >= _PERIOD_CLICKS / 2:
            return _STOPPED
        if min(map(self.surprise, usual)) < _STANDARD_ERRORS:
            return 1.0
        low, high = _STOPPED, _HIGHEST
        while high > 1.005 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._scores(middle)[0].sum() > 0 else (low, middle)
        return low if abs(math.log(low)) > math.log(_LEAST_SHIFT) else 1.0


def common_shifts(clicks: Array, expected: Array) -> Array:
    """The shift in each span of time, or 1. `clicks` and `expected` are [spans, ads], oldest first."""
    starts, shifts, shift = _period_starts(expected.sum(1)), np.ones(len(clicks)), 1.0
    shape = rate = np.full(clicks.shape[1], float(_LEAST_SURE))
    for number, (start, end) in enumerate(pairwise(starts)):
        ends = sorted({starts[min(number + periods, len(starts) - 1)] for periods in _LOOK_AHEAD})
        sums = [(clicks[start:each].sum(0).clip(0), expected[start:each].sum(0).clip(0)) for each in ends]
        if np.count_nonzero(sums[0][1]) > 1:
            sureness = np.minimum(shape, _MOST_SURE)
            periods = [
                _Period(c[e > 0], (e * shape / rate)[e > 0], sureness[e > 0]) for c, e in sums if e.any()
            ]
            found = (period.new_shift({1.0, shift}) for period in periods)
            shift = min(dict.fromkeys((1.0, shift, *found)), key=periods[0].surprise)
        shifts[start:end], shape, rate = shift, shape + sums[0][0], rate + shift * sums[0][1]
    return shifts


def _period_starts(expected: Array) -> list[int]:
    """Groups spans, from the newest back, into periods that have enough clicks to judge by."""
    starts, gathered = [len(expected)], 0.0
    for span in reversed(range(len(expected))):
        if (gathered := gathered + expected[span]) >= _PERIOD_CLICKS or span == 0:
            starts, gathered = [span, *starts], 0.0
    return starts

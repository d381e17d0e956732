"""Finds the shifts in clicks that are common to all ads, as when a tracker stops or counts twice.

Each ad's clicks are compared with what its own earlier evidence predicts. Good ads win more auctions, and
so the winners get more clicks than the model expects; against their corrected rates they do not.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array

_PERIOD_CLICKS, _PERIOD_DELAYS = 25, 6
_LOOK_AHEAD = (1, 2, 4, 8)
"""A shift too small to show in one period may show in this many together."""
_LEAST_SURE, _MOST_SURE = 3, 12
"""How many clicks an ad's rate is taken to rest on. Both are low, so that a few ads cannot pass for all."""
_STANDARD_ERRORS = 3.5
_LEAST_SHIFT = 1.25


class _Period(NamedTuple):
    """Each ad's clicks, how many its earlier evidence predicts, and how sure that evidence is."""

    clicks: Array
    predicted: Array
    sureness: Array

    @property
    def ratio(self) -> float:
        return float(self.clicks.sum() / max(self.predicted.sum(), 1e-9))

    def misfit(self, shift: float) -> float:
        return abs(math.log((self.clicks.sum() + 1) / (shift * self.predicted.sum() + 1)))

    @property
    def is_clearly_shifted(self) -> bool:
        """A negative binomial's score test. It cuts outliers, and leaves out the ad furthest off."""
        if not self.clicks.any():
            return bool(self.predicted.sum() - self.predicted.max() >= _PERIOD_CLICKS / 2)
        weights = self.sureness / (self.sureness + self.predicted)
        scores = weights * np.minimum(self.clicks - self.predicted, 3 * np.sqrt(self.predicted / weights) + 1)
        scores *= 1 if self.ratio > 1 else -1
        variances, furthest = weights * self.predicted, scores.argmax()
        error = math.sqrt(variances.sum() - variances[furthest] + 1)
        return bool(scores.sum() - scores[furthest] > _STANDARD_ERRORS * error)


def common_shifts(clicks: Array, expected: Array, ends: Array, delay_seconds: float) -> Array:
    """The shift in each span of time, or 1. `clicks` and `expected` are [spans, ads], oldest first.

    A period is shifted if its clicks are nearer to the last period's shift, or to a clear one that starts
    with it, than to none. Its shift is then its own ratio, so that it moves ads only against each other.
    """
    starts, shifts, shift = _period_starts(expected.sum(1), ends, delay_seconds), np.ones(len(clicks)), 1.0
    past_clicks = past_expected = np.full(clicks.shape[1], float(_LEAST_SURE))
    for number, (start, end) in enumerate(pairwise(starts)):
        factors, sureness = past_clicks / past_expected, np.minimum(past_clicks, _MOST_SURE)
        horizons = sorted({starts[min(number + periods, len(starts) - 1)] for periods in _LOOK_AHEAD})
        ahead = [
            _Period(clicks[start:until].sum(0), factors * expected[start:until].sum(0), sureness)
            for until in horizons
        ]
        period, suspected = ahead[0], [shift, *(each.ratio for each in ahead if each.is_clearly_shifted)]
        is_large = not 1 / _LEAST_SHIFT < period.ratio < _LEAST_SHIFT
        shift = period.ratio if is_large and min(map(period.misfit, suspected)) < period.misfit(1) else 1.0
        shifts[start:end] = shift
        past_clicks = past_clicks + period.clicks
        past_expected = past_expected + shift * expected[start:end].sum(0)
    return shifts


def _period_starts(expected: Array, ends: Array, delay_seconds: float) -> list[int]:
    """Groups spans, from the newest back, into periods with enough clicks to judge by.

    A period also lasts several times the clicks' delay, or clicks that come in bursts would look like shifts.
    """
    starts = [len(expected)]
    for span in reversed(range(1, len(expected))):
        newer, older = ends[starts[0] - 1] - ends[span - 1], ends[span - 1] - ends[0]
        is_long = min(newer, older) >= _PERIOD_DELAYS * delay_seconds
        if is_long and min(expected[span : starts[0]].sum(), expected[:span].sum()) >= _PERIOD_CLICKS:
            starts.insert(0, span)
    return [0, *starts]

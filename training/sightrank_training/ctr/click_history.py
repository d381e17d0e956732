"""The recent clicks by hour, from which a model takes its level. A warm start carries them on.

The level is that of the last whole days, up to a week, so that the end of a log does not set every pCTR.
"""

import math
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.clock import HOUR
from sightrank.registry.model_card import Provenance
from sightrank_training.ctr.data.late_clicks import SHIFT_DAYS
from sightrank_training.ctr.data.selection import Selection

_ENOUGH_CLICKS = 1_000
"""These fix a level to about 3%. A week with fewer is extended backwards."""

_WEEK_DAYS = 7
_MAX_HOURS = 24 * 400
_SHIFT_ERRORS = 3


class ClickHistory(NamedTuple):
    """One entry for each hour that had rows, in order. `expected` is the clicks that the model gives it."""

    hour: Array
    rows: Array
    shown: Array
    clicks: Array
    expected: Array

    @classmethod
    def of(cls, rows: Selection, earlier: "ClickHistory | None") -> "ClickHistory":
        """The last week, with no clicks expected yet. Rows without days are the day after `earlier`."""
        if rows.has_days:
            # A few stray times must not decide where the days begin.
            last = np.quantile(rows.summary.sample["time"], 0.999) // HOUR
            hours = np.arange(max(rows.summary.first_time // HOUR, last - _MAX_HOURS), last + 1)
        else:
            hours = np.array([earlier.hour[-1] + 24 if earlier else 0.0])
        count, shown, clicks = rows.tally(hours * HOUR)
        whole = cls(hours, count, shown, clicks, np.zeros(len(hours)))._where(count > 0)
        return whole._where(whole._days() < whole._window_days())

    @classmethod
    def assumed(cls, training: Provenance, rate: float) -> "ClickHistory":
        """Stands in for the history of a format 1 model, which stored none: one day, at the model's rate."""
        shown = np.array([float(training.rows)])
        return cls(np.array([(training.until or 0) // HOUR]), shown, shown, shown * rate, shown * rate)

    def _where(self, chosen: Array) -> "ClickHistory":
        return ClickHistory(*(column[chosen] for column in self))

    def _days(self) -> Array:
        """How many days before the last hour each entry is."""
        return np.asarray((self.hour[-1] - self.hour) // 24, np.int64)

    def _window_days(self) -> int:
        clicks = np.bincount(self._days(), self.clicks).cumsum()
        return max(_WEEK_DAYS, int(clicks.searchsorted(_ENOUGH_CLICKS)) + 1)

    def then(self, later: "ClickHistory") -> "ClickHistory":
        joined = ClickHistory(*map(np.concatenate, zip(self, later, strict=True)))
        joined = joined._where(joined.hour.argsort(kind="stable"))
        return joined._where(joined._days() < joined._window_days())

    def scaled(self, factor: float) -> "ClickHistory":
        return self._replace(expected=self.expected * factor)

    def ratio(self) -> float:
        """Observed over expected clicks, in the whole days or, if the ratio has shifted, in those since."""
        days = self._days()
        hours = np.bincount(days[np.unique(self.hour, return_index=True)[1]])
        clicks, expected = (np.bincount(days, column)[hours > 0] for column in (self.clicks, self.expected))
        is_partial = hours[-1] < 0.9 * hours.max()
        if is_partial and clicks[:-1].sum() >= min(_ENOUGH_CLICKS, 0.5 * clicks.sum()):
            clicks, expected = clicks[:-1], expected[:-1]
        held = _days_since_shift(clicks, expected)
        return float((clicks[:held].sum() + 0.5) / (expected[:held].sum() + 0.5))


def _days_since_shift(clicks: Array, expected: Array) -> int:
    """Takes days, newest first. A shift must be more than chance, and show on every day since."""
    held, clearest, daily = len(clicks), float(_SHIFT_ERRORS), np.log((clicks + 0.5) / (expected + 0.5))
    for days in range(SHIFT_DAYS, len(clicks)):
        counts = clicks[:days].sum() + 0.5, clicks[days:].sum() + 0.5
        new, old = (
            math.log(counts[0] / (expected[:days].sum() + 0.5)),
            math.log(counts[1] / (expected[days:].sum() + 0.5)),
        )
        errors = abs(new - old) / math.sqrt(1 / counts[0] + 1 / counts[1])
        if errors > clearest and (abs(daily[:days] - new) < abs(daily[:days] - old)).all():
            held, clearest = days, errors
    return held

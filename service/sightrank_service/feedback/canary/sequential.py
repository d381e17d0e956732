"""Intervals for an A/B test that stay valid however often it is looked at.

They are asymptotic confidence sequences with a normal mixture (Waudby-Smith et al., "Time-uniform central
limit theory and asymptotic confidence sequences"). The unit is a user, since a user's clicks go together.
"""

import math
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array
from sightrank.estimate import Estimate

MIN_USERS = 20
"""In each arm. With fewer, the normal approximation cannot be trusted."""

_ERROR_RATE = 0.025
"""For each of CTR and revenue, so that the two together err at most 5% of the time."""
_SPLIT_ERROR_RATE = 0.001
_MIXTURE_EVENTS = 20
"""Intervals are tightest at about ten times this many events, and very wide well below it."""


def standard_errors(events: float, error_rate: float = _ERROR_RATE) -> float:
    """How many standard errors a margin spans, once the smaller arm is due this many events."""
    growth = events / _MIXTURE_EVENTS
    return math.sqrt((1 + 1 / growth) * math.log((1 + growth) / error_rate**2))


class Comparison(NamedTuple):
    """Each arm's rate, and the canary's change as a share of the live rate. None is for no data."""

    live: Estimate | None
    canary: Estimate | None
    change: Estimate | None
    events: float = 0.0


class Arms(NamedTuple):
    """The users of a test. Each entry stands for `users` of them, who all have the same figures."""

    is_canary: Array
    users: Array
    share: float

    @property
    def smaller_share(self) -> float:
        return min(self.share, 1 - self.share)

    def sums(self, values: Array | float) -> Array:
        """The live arm's sum over its users, and the canary's."""
        return np.bincount(self.is_canary, self.users * values, 2)

    def ratio(
        self, outcomes: Array, exposures: Array, events: Array, seen: Array | float = 1.0
    ) -> Comparison:
        """Compares outcomes for each exposure, by the delta method. `events` counts the non-zero outcomes.

        `seen` is the share of each arm's exposures that these are. The others had no outcome.
        """
        exposed = self.sums(exposures)
        rates = self.sums(outcomes) / np.where(exposed, exposed, 1)
        if not exposed.all():
            live, canary = (Estimate(float(r)) if n else None for r, n in zip(rates, exposed, strict=True))
            return Comparison(live, canary, None)
        own = self.sums((outcomes - rates[self.is_canary.astype(int)] * exposures) ** 2) / exposed**2
        common = self.users @ (outcomes - rates @ exposed / exposed.sum() * exposures) ** 2 / exposed.sum()
        # A small arm that has had few clicks by chance also looks less variable than it is.
        variances = np.maximum(own, common / exposed)
        # Whose the others were is not known. At worst they were all other users'.
        variances += rates**2 * (1 - seen) * self.sums(exposures**2.0) / exposed**2
        return self._compared(seen * rates, seen**2 * variances, events)

    def has_its_share(self, sizes: Array) -> bool:
        """Whether the canary's part of these users' sizes is within chance of its share."""
        if not (expected := self.users.sum() * self.smaller_share):
            return True
        surplus = self.users @ (sizes * (self.is_canary - self.share))
        # One large user in a small arm is far likelier than the expected variance alone would have it.
        squares = self.sums(sizes**2.0)
        seen = squares @ [self.share**2, (1 - self.share) ** 2]
        variance = max(seen, self.share * (1 - self.share) * squares.sum())
        return bool(abs(surplus) <= standard_errors(expected, _SPLIT_ERROR_RATE) * math.sqrt(variance))

    def _compared(self, rates: Array, variances: Array, events: Array) -> Comparison:
        (live, canary), due = rates.tolist(), float(self.users @ events) * self.smaller_share
        if not due or self.sums(1).min() < MIN_USERS:
            return Comparison(Estimate(live), Estimate(canary), Estimate(canary / live - 1) if live else None)
        live_margin, canary_margin = (standard_errors(due) * np.sqrt(variances)).tolist()
        margin = math.hypot(live_margin, canary_margin)
        return Comparison(
            _around(live, live_margin, least=0),
            _around(canary, canary_margin, least=0),
            _around(canary / live - 1, margin / live, least=-1) if live else None,
            due,
        )


def _around(value: float, margin: float, least: float) -> Estimate:
    return Estimate(value, max(value - margin, float(least)), value + margin)


def growth_to_resolve(change: float, margin: float, events: float) -> float:
    """By what factor the traffic must grow for an interval with this margin to shrink to that change."""
    growth = 1.0
    while margin * standard_errors(events * growth) / standard_errors(events) > change * math.sqrt(growth):
        growth *= 1.05
    return growth

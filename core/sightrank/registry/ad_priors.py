"""How sure a model is of each ad's click rate, in clicks.

An ad's true rate is the model's times a factor, whose prior is a Gamma distribution with mean 1 and shape
`a`. After `c` clicks, where the model expected `e`, the factor's mean is `(a + c) / (a + e)`.
"""

from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array

DEFAULT_STRENGTH = 4.0
"""For a new ad, where training could not tell: its rate is then known to within a half."""
_MAX_RATE = 0.99
_DRIFT = 0.1
"""However many clicks an ad has had, its rate may since have moved by this share."""


def corrected(pctr: Array, factors: Array) -> Array:
    """The model's pCTRs times their factors. A correction takes none past `_MAX_RATE`."""
    rates: Array = np.minimum(pctr * factors, np.maximum(pctr, _MAX_RATE))
    return rates


class AdPriors(NamedTuple):
    """`clicks` has each trained ad's clicks, by its embedding row less `unknown_row`."""

    new_ad_strength: float
    clicks: Array
    unknown_row: int

    def strengths(self, rows: Array) -> Array:
        """The prior's `a` for the ads with these embedding rows. A new ad's is 0, or the unknown row."""
        clicks = self.clicks.take(rows - self.unknown_row, mode="clip")
        strengths: Array = (1 / (1 / (self.new_ad_strength + clicks) + _DRIFT**2)).astype(np.float32)
        return strengths

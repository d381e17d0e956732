"""How a position on the page changes a pCTR."""

from collections.abc import Mapping

import numpy as np

from sightrank.arrays import Array


class PositionEffects:
    def __init__(self, effects: Mapping[int, float]) -> None:
        """`effects` gives what each position seen in training adds to the average slot's logit."""
        positions, values = zip(*sorted((effects or {0: 0.0}).items()), strict=True)
        self._effects, self._midpoints = np.array(values), np.add(positions[:-1], positions[1:]) / 2

    def at(self, positions: Array) -> Array:
        """An unseen position takes the nearest seen one, and NaN stands for the average slot."""
        return np.where(np.isnan(positions), 0, self._effects[self._midpoints.searchsorted(positions)])

    def moved(self, pctr: Array, positions: Array) -> Array:
        """The average slot's pCTRs at these positions. The two arrays are broadcast."""
        odds = pctr * np.exp(self.at(positions))
        moved: Array = odds / (odds + (1 - pctr))
        return moved

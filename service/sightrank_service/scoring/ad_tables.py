"""One model's precomputed rows for every ad, in memory."""

from collections.abc import Sequence
from threading import Lock

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank_service.scoring.index import AdIndex, hashes_of

ACTIVE, DELETED, PAUSED = range(3)
"""An ad's state. Whether it is deleted may stand for it, since False is `ACTIVE` and True `DELETED`."""


class AdTables:
    """Row 0 is the unknown ad. One thread writes, and both it and the readers hold `lock`."""

    def __init__(self, unknown: Arrays, expected_ads: int) -> None:
        self.lock = Lock()
        self.tables = unknown
        self.index = AdIndex(1)
        self._states = np.zeros(1, np.int8)
        self._long_gone = np.zeros(0, np.int64)
        """The sorted hashes of the deleted ads that have no row."""
        self._grow(expected_ads + expected_ads // 32 + 1_024)

    def __len__(self) -> int:
        """The ads that are not deleted."""
        return self.index.size - 1 - int(np.count_nonzero(self._states == DELETED))

    def states(self, ad_ids: list[str], rows: Array) -> Array:
        """Each ad's state. An unknown ad is active."""
        states = self._states.take(rows)
        if len(self._long_gone) and np.count_nonzero(rows) < len(rows):
            hashes = hashes_of([ad_ids[place] for place in np.flatnonzero(rows == 0).tolist()])
            is_gone = self._long_gone.take(self._long_gone.searchsorted(hashes), mode="clip") == hashes
            states[rows == 0] = np.where(is_gone, DELETED, ACTIVE)
        return states

    def add_long_gone(self, hashes: Array) -> None:
        """Remembers deleted ads in eight bytes each, by their `hashes_of`."""
        self._long_gone = np.sort(np.concatenate([self._long_gone, hashes]), kind="stable")

    def locate(self, ad_ids: list[str]) -> Array:
        """Rows for a history, in which a deleted ad counts as unknown."""
        rows = self.index.find(ad_ids)
        rows[self._states.take(rows) == DELETED] = 0
        return rows

    def reserve(self, ads: int) -> None:
        """Makes room for that many more ads."""
        if (needed := self.index.size + ads) > len(self._states):
            self._grow(2 * needed)

    def put(self, ad_ids: Sequence[str], parts: Arrays, states: Sequence[int]) -> Array:
        """Returns the rows whose picture has changed."""
        rows = self.index.add(ad_ids)
        replaced: Array = rows[self.tables["ad_pictures"][rows] != parts["ad_pictures"]]
        self._states[rows] = states
        for name, table in self.tables.items():
            table[rows] = parts[name]
        return replaced

    def _grow(self, capacity: int) -> None:
        """Copies the tables outside the lock. Rows that are never written take no memory."""

        def grown(table: Array) -> Array:
            larger = np.zeros((capacity, *table.shape[1:]), table.dtype)
            larger[: self.index.size] = table[: self.index.size]
            return larger

        tables = {name: grown(table) for name, table in self.tables.items()}
        states, index = grown(self._states), self.index.resized(capacity)
        with self.lock:
            self.tables, self._states, self.index = tables, states, index

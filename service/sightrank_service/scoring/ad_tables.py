"""One model's precomputed rows for every ad, in memory."""

from collections.abc import Sequence
from threading import Lock

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank_service.scoring.index import AdIndex, hashes_of


class AdTables:
    """Row 0 is the unknown ad. One thread writes, and both it and the readers hold `lock`."""

    def __init__(self, unknown: Arrays, expected_ads: int) -> None:
        self.lock = Lock()
        self.tables = unknown
        self.index = AdIndex(1)
        self.deleted = np.zeros(1, bool)
        self._long_gone = np.zeros(0, np.int64)
        """The sorted hashes of the deleted ads that have no row."""
        self._grow(expected_ads + expected_ads // 32 + 1_024)

    def __len__(self) -> int:
        """The ads that are not deleted."""
        return self.index.size - 1 - int(np.count_nonzero(self.deleted))

    def are_deleted(self, ad_ids: list[str], rows: Array) -> Array:
        deleted = self.deleted.take(rows)
        if len(self._long_gone) and np.count_nonzero(rows) < len(rows):
            hashes = hashes_of([ad_ids[place] for place in np.flatnonzero(rows == 0).tolist()])
            deleted[rows == 0] = (
                self._long_gone.take(self._long_gone.searchsorted(hashes), mode="clip") == hashes
            )
        return deleted

    def add_long_gone(self, hashes: Array) -> None:
        """Remembers deleted ads in eight bytes each, by their `hashes_of`."""
        self._long_gone = np.sort(np.concatenate([self._long_gone, hashes]), kind="stable")

    def locate(self, ad_ids: list[str]) -> Array:
        """Rows for a history, in which a deleted ad counts as unknown."""
        rows = self.index.find(ad_ids)
        rows[self.deleted.take(rows)] = 0
        return rows

    def reserve(self, ads: int) -> None:
        """Makes room for that many more ads."""
        if (needed := self.index.size + ads) > len(self.deleted):
            self._grow(2 * needed)

    def put(self, ad_ids: Sequence[str], parts: Arrays, deleted: Sequence[bool]) -> Array:
        """Returns the rows whose picture has changed."""
        rows = self.index.add(ad_ids)
        replaced: Array = rows[self.tables["ad_pictures"][rows] != parts["ad_pictures"]]
        self.deleted[rows] = deleted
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
        deleted, index = grown(self.deleted), self.index.resized(capacity)
        with self.lock:
            self.tables, self.deleted, self.index = tables, deleted, index

"""Maps ad IDs to row numbers, a whole request at a time.

A dict's cache misses cost as much as the model does, so this is one NumPy table of the IDs' 64-bit hashes.
They come from Python's `hash`, so they must never leave the process.
"""

from collections.abc import Sequence

import numpy as np

from sightrank.arrays import Array

_SLOTS_PER_AD = 7


def hashes_of(ad_ids: Sequence[str]) -> Array:
    return np.fromiter(map(hash, ad_ids), np.int64, len(ad_ids))


class AdIndex:
    """A hash's low bits choose its slot, so the slot keeps only the high bits, and the row below them.

    The few hashes in a hundred that find their slot taken go to a dict. Row 0 means unknown.
    """

    def __init__(self, capacity: int) -> None:
        self._mask = (1 << (_SLOTS_PER_AD * capacity).bit_length()) - 1
        self._slots = np.zeros(self._mask + 1, np.int64)
        self._overflow: dict[int, int] = {}
        self._row_hashes = np.zeros(capacity, np.int64)
        self.size = 1

    def find(self, ad_ids: Sequence[str]) -> Array:
        hashes = hashes_of(ad_ids)
        slots = hashes & self._mask
        rows: Array = self._slots.take(slots) ^ hashes ^ slots
        (missed,) = (rows & ~self._mask).nonzero()
        if len(missed):
            get = self._overflow.get
            rows[missed] = [get(code, 0) for code in hashes[missed].tolist()]
        return rows

    def add(self, ad_ids: Sequence[str]) -> Array:
        """The rows of distinct IDs. An ID that has none gets the next free one."""
        rows = self.find(ad_ids)
        new = rows == 0
        rows[new] = self._append(hashes_of(ad_ids)[new])
        return rows

    def resized(self, capacity: int) -> "AdIndex":
        larger = AdIndex(capacity)
        larger._append(self._row_hashes[1 : self.size])
        return larger

    def _append(self, hashes: Array) -> Array:
        rows = np.arange(self.size, self.size + len(hashes))
        self._row_hashes[rows] = hashes
        self.size += len(hashes)
        slots = hashes & self._mask
        entries = hashes ^ slots ^ rows
        free = self._slots[slots] == 0
        self._slots[slots[free]] = entries[free]
        lost = self._slots[slots] != entries
        self._overflow.update(zip(hashes[lost].tolist(), rows[lost].tolist(), strict=True))
        return rows

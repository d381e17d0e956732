"""A capacity that keys share, so that one key can never shut the others out."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sightrank.errors import Unavailable
from sightrank.storage.keys import Key


class Shares:
    """A key may hold half of what the other keys leave. An advertiser's keys count as one."""

    def __init__(self, capacity: int, what: str) -> None:
        self._free, self._what = capacity, what
        self._held: Counter[str] = Counter()

    @contextmanager
    def holding(self, key: Key) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes an amount, or refuses. All that was taken is returned afterwards."""
        holder, taken = key.advertiser or key.id, 0

        def take(amount: int) -> None:
            nonlocal taken
            if self._held[holder] + amount > self._free - amount:
                raise Unavailable(f"too many {self._what} are in progress; try again")
            taken += amount
            self._held[holder] += amount
            self._free -= amount

        try:
            yield take
        finally:
            self._held[holder] -= taken
            self._free += taken

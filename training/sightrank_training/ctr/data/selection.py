"""Some of a dataset's rows, streamed in order or shuffled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.evaluation import unsampled
from sightrank.tables.cells import PLAUSIBLE_TIMES
from sightrank_training.ctr.data.dataset import Dataset, stacked

Choose = Callable[[Arrays], Array]

_SAMPLE_ROWS = 200_000
_BLOCKS_MIXED = 64
_GOLDEN_RATIO = 0.6180339887498949


def _scattered(numbers: Array) -> Array:
    """Maps whole numbers into [0, 1) so that any run of them is spread evenly."""
    return numbers * _GOLDEN_RATIO % 1


def _shown(block: Arrays) -> Array:
    return unsampled(block["click"], block["weight"], block["rate"])[1]


def period_starts(times: Array, count: int = 8) -> Array:
    """Cuts time into up to `count` periods with about as many of these times in each. Ties stay together."""
    return np.unique(np.quantile(times, np.arange(count) / count, method="lower"))


def periods_of(times: Array, starts: Array) -> Array:
    """Each time's period. The first also takes any earlier times."""
    return starts[1:].searchsorted(times, "right")


def rows_of(block: Arrays, chosen: Array | slice) -> Arrays:
    if isinstance(chosen, slice):
        return {name: array[chosen] for name, array in block.items()}
    return {name: array.take(chosen, axis=0) for name, array in block.items()}


@dataclass(frozen=True)
class Summary:
    """`impressions` has a count for each of `Dataset.ads`.

    `clicks` and `shown` are weighted, and `shown` includes the non-clicks that sampling dropped.
    """

    rows: int
    clicks: float
    shown: float
    first_time: float
    last_time: float
    impressions: Array
    sample: Arrays


class Newest(NamedTuple):
    """The rows after `cutoff`, and `tied` of the rows at it."""

    choose: Choose
    cutoff: float
    tied: int


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    conditions: tuple[Choose, ...] = ()
    edit: Callable[[Arrays], Arrays] | None = None

    def where(self, condition: Choose) -> "Selection":
        return replace(self, conditions=(*self.conditions, condition))

    def without(self, condition: Choose) -> "Selection":
        return self.where(lambda block: ~condition(block))

    def _block(self, index: int) -> Arrays:
        block = self.dataset.block(index)
        if self.conditions:
            chosen = np.logical_and.reduce([condition(block) for condition in self.conditions])
            block = rows_of(block, np.flatnonzero(chosen))
        return self.edit(block) if self.edit else block

    def __iter__(self) -> Iterator[Arrays]:
        return (block for block in map(self._block, range(self.dataset.blocks)) if len(block["click"]))

    @cached_property
    def summary(self) -> Summary:
        impressions, count, clicks, total = np.zeros(len(self.dataset.ads)), 0, 0.0, 0.0
        first, last, samples, stride = np.inf, -np.inf, [], 1 + self.dataset.rows // _SAMPLE_ROWS
        for block in self:
            np.add.at(impressions, block["ad"], block["impressions"].astype(np.float64))
            count += len(block["click"])
            clicks += float((block["click"] * block["weight"]).sum(dtype=np.float64))
            total += float(_shown(block).sum())
            first, last = min(first, block["time"].min()), max(last, block["time"].max())
            kept = {name: array for name, array in block.items() if name not in self.dataset.token_tensors}
            samples.append(rows_of(kept, np.arange(0, len(block["click"]), stride)))
        sample = stacked(samples) if samples else {}
        return Summary(count, clicks, total, float(first), float(last), impressions, sample)

    @property
    def has_days(self) -> bool:
        """Whether the rows have real times, and the model is for the time after them."""
        data = self.dataset.spec.data
        return bool(data.time and data.split != "random" and self.summary.last_time > PLAUSIBLE_TIMES[0])

    def tally(self, starts: Array) -> Array:
        """[3, P]: the rows, impressions and clicks of each period."""
        sums = np.zeros((3, len(starts)))
        for block in self:
            periods = periods_of(block["time"], starts)
            columns = None, _shown(block), block["click"] * block["weight"]
            sums += [np.bincount(periods, column, len(starts)) for column in columns]
        return sums

    def thinned(self, share: float) -> "Selection":
        return self if share >= 1 else self.where(lambda block: _scattered(block["order"]) < share)

    def newest(self, share: float) -> Newest:
        """The newest share of the rows. A file's order may not be random, so it never decides."""
        if not self.dataset.spec.data.time:
            return Newest(lambda block: block["draw"] > 1 - share, -np.inf, 0)
        times = self.summary.sample["time"]
        cutoff = float(np.quantile(times, 1 - share, method="lower"))
        later = (times > cutoff).mean()
        tied = 0 if later >= share / 4 else round((share - later) * self.summary.rows)
        return Newest(self.after(cutoff, tied), cutoff, tied)

    def after(self, time: float, tied: int) -> Choose:
        """Chooses the rows after `time`, and `tied` of those at it: the same ones in any later log."""
        at_time = (
            [block["order"] for block in self.where(lambda block: block["time"] == time)] if tied else []
        )
        orders = np.concatenate([np.zeros(0, np.int64), *at_time])
        chosen = orders[_scattered(np.arange(len(orders))).argsort()[:tied]]
        marked = np.bincount(chosen, minlength=self.dataset.rows if tied else 0) > 0
        return lambda block: (block["time"] > time) | (tied > 0 and marked[block["order"]])

    def shuffled(self, batch_size: int, random: np.random.Generator) -> Iterator[Arrays]:
        """Yields full batches for ever. Each epoch mixes a few blocks at a time, from all over the log."""
        left: list[Arrays] = []
        while True:
            order = random.permutation(self.dataset.blocks)
            for indices in np.array_split(order, -(-len(order) // _BLOCKS_MIXED)):
                pool = stacked([*left, *map(self._block, indices)])
                places = random.permutation(len(pool["click"]))
                whole = len(places) - len(places) % batch_size
                yield from (rows_of(pool, rows) for rows in places[:whole].reshape(-1, batch_size))
                left = [rows_of(pool, places[whole:])]

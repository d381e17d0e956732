"""Some of a dataset's rows, streamed in order or shuffled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank_training.ctr.data.dataset import Dataset, stacked

Choose = Callable[[Arrays], Array]

_SAMPLE_ROWS = 200_000
_BLOCKS_MIXED = 16


def rows_of(block: Arrays, chosen: Array | slice) -> Arrays:
    if isinstance(chosen, slice):
        return {name: array[chosen] for name, array in block.items()}
    return {name: array.take(chosen, axis=0) for name, array in block.items()}


@dataclass(frozen=True)
class Summary:
    """`impressions` counts rows for each of `Dataset.ads`. `shown` also counts the dropped non-clicks."""

    rows: int
    clicks: int
    shown: float
    first_time: float
    last_time: float
    impressions: Array
    sample: Arrays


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
        impressions, clicks, shown = np.zeros(len(self.dataset.ads), np.int64), 0, 0.0
        first, last, samples, stride = np.inf, -np.inf, [], 1 + self.dataset.rows // _SAMPLE_ROWS
        for block in self:
            np.add.at(impressions, block["ad"], 1)
            clicks += int(block["click"].sum())
            shown += float(np.where(block["click"], 1, 1 / block["rate"]).sum())
            first, last = min(first, block["time"].min()), max(last, block["time"].max())
            kept = {name: array for name, array in block.items() if name not in self.dataset.token_tensors}
            samples.append(rows_of(kept, np.arange(0, len(block["click"]), stride)))
        sample = stacked(samples) if samples else {}
        return Summary(int(impressions.sum()), clicks, shown, float(first), float(last), impressions, sample)

    def newest(self, share: float) -> tuple[Choose, float]:
        """Chooses the newest share of the rows, and gives the time just before them.

        If too many rows share one time, it takes those that come last in the log.
        """
        sample = self.summary.sample
        cutoff = float(np.quantile(sample["time"], 1 - share, method="lower"))
        if (sample["time"] > cutoff).mean() >= share / 4:
            return lambda block: block["time"] > cutoff, cutoff
        late = sample["time"] >= cutoff
        last = np.quantile(sample["order"][late], 1 - share / late.mean())
        return lambda block: (block["time"] >= cutoff) & (block["order"] > last), self.summary.last_time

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

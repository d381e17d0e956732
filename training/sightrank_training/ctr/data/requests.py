"""Finds the rows that share a request, since those are not independent evidence."""

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.pairs import ODD
from sightrank_training.ctr.data.selection import Choose, Selection

_SIGNS = 8
_SAMPLE_ROWS = 200_000
_FEWEST_PAIRS, _RIVALRY = 50, 0.5


def _hashes(columns: list[Array], rows: int) -> Array:
    hashes = np.full(rows, ODD)
    for column in (*columns, np.zeros(rows)):  # the last round only mixes
        hashes = (hashes ^ column.astype(np.float64).view(np.uint64)) * ODD
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _features(block: Arrays) -> list[Array]:
    """The request's values. A list is summed, since its padding differs from block to block."""
    arrays = [array for name, array in sorted(block.items()) if name.startswith("request_")]
    return [column for array in arrays for column in (array.sum(2) if array.ndim == 3 else array).T]


def _keys(block: Arrays) -> Array:
    """The same for rows with one time and the same request features."""
    return _hashes([*_features(block), block["time"]], len(block["time"]))


def rival_rows(rows: Selection) -> float:
    """How many rows compete for a request's one click, as where non-clicks are sampled for each click.

    It is 1 if a request's rows are clicked together at least half as often as chance would have it.
    """
    share, requests, counts = _SAMPLE_ROWS / rows.summary.rows, [], []
    for block in rows:
        keys, shown = _keys(block), block["impressions"].astype(np.float64)
        requests.append(keys[is_sampled := keys / 2.0**64 < share])
        counts.append(np.stack([shown, shown * block["click"]])[:, is_sampled])
    distinct, places = np.unique(np.concatenate(requests), return_inverse=True)
    shown, clicks = np.concatenate(counts, 1)
    pairs, clicked_pairs = (np.sum(np.bincount(places, each) ** 2) - each @ each for each in (shown, clicks))
    by_chance = pairs * (clicks.sum() / max(shown.sum(), 1)) ** 2
    are_rivals = by_chance > _FEWEST_PAIRS and clicked_pairs < _RIVALRY * by_chance
    return len(places) / len(distinct) if are_rivals else 1


def whole_requests(rows: Selection, choose: Choose) -> Choose:
    """Chooses every row of the requests that have a chosen row."""
    keys = np.unique(np.concatenate([np.zeros(0, np.uint64), *map(_keys, rows.where(choose))]))
    marked = np.zeros(rows.dataset.rows, bool)
    for block in rows if len(keys) else ():
        theirs = _keys(block)
        marked[block["order"]] = keys.take(keys.searchsorted(theirs), mode="clip") == theirs
    return lambda block: marked[block["order"]]


def repeats(rows: Selection) -> Array:
    """For each of `Dataset.ads`, about how many of its impressions have the same request features as any one.

    Each request gets random signs. The square of an ad's signed sum is then, on average, the sum of the
    squares of its requests' impressions, whether or not the log has summed them.
    """
    sums = np.zeros((_SIGNS, len(rows.dataset.ads)))
    for block in rows:
        hashes, shown = _hashes(_features(block), len(block["ad"])), block["impressions"].astype(np.float64)
        for bit, signed in enumerate(sums):
            np.add.at(signed, block["ad"], np.where(hashes >> np.uint64(63 - bit) & 1, shown, -shown))
    sizes: Array = np.square(sums).mean(0) / rows.summary.impressions.clip(min=1)
    return sizes.clip(min=1)

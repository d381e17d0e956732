"""A cohort: each ad's clicks and expected clicks, from the events that arrived in one span of time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sightrank.arrays import Array
from sightrank.clock import DAY
from sightrank.features.ads import PICTURE_DIGITS

HALF_LIFE_SECONDS = 3 * DAY
BIN_GROWTH = 1.1
DELAY_EDGES = np.append(0, BIN_GROWTH ** np.arange(160))
"""The bins, in seconds, by which clicks' delays are counted."""

_NEGLIGIBLE = 1e-4


def fading(age_seconds: Any) -> Any:
    return 0.5 ** (np.maximum(age_seconds, 0) / HALF_LIFE_SECONDS)


class Cohort(NamedTuple):
    """`time` is the mean time of its impressions, at which its figures have not faded yet.

    `delays` has its clicks by how long after their impressions they came. The other arrays have an entry for
    each creative, in the order of `keys`. `pictures` are 0 for none.
    """

    first: float
    last: float
    time: float
    delays: Array
    keys: Array
    ad_ids: Array
    pictures: Array
    clicks: Array
    expected: Array

    @classmethod
    def summed(cls, times: tuple[float, float, float], delays: Array, *columns: Array) -> "Cohort":
        """Makes a cohort from columns in which a creative may repeat."""
        keys, *facts, clicks, expected = columns
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        clicks, expected = (np.bincount(places, each, len(firsts)) for each in (clicks, expected))
        kept = np.maximum(abs(clicks), abs(expected)) > 0
        sums = (each[kept].astype(np.float32) for each in (clicks, expected))
        return cls(*times, delays, *(column[firsts[kept]] for column in (keys, *facts)), *sums)

    @classmethod
    def merged(cls, cohorts: Sequence["Cohort"]) -> "Cohort":
        """Leaves out what has faded to nothing, so that ads which ended long ago take no room."""
        sizes = [float(abs(each.expected).sum()) + 1e-9 for each in cohorts]
        time = float(np.average([each.time for each in cohorts], weights=sizes))
        first, last = min(each.first for each in cohorts), max(each.last for each in cohorts)
        parts, delays = [], np.zeros(len(DELAY_EDGES))
        for each in cohorts:
            scale = 0.5 ** ((time - each.time) / HALF_LIFE_SECONDS)
            is_old = last - each.last > HALF_LIFE_SECONDS
            kept = (each.clicks + each.expected) * fading(last - each.time) > (
                _NEGLIGIBLE if is_old else -np.inf
            )
            columns = (
                each.keys,
                each.ad_ids,
                each.pictures,
                scale * each.clicks,
                scale * each.expected,
            )
            parts.append([column[kept] for column in columns])
            delays += scale * each.delays
        return cls.summed((first, last, time), delays, *map(np.concatenate, zip(*parts, strict=True)))

    def encoded(self) -> bytes:
        arrays = [
            each.tolist() if each.dtype == object else (each.dtype.str, each.tobytes()) for each in self[3:]
        ]
        return msgspec.msgpack.encode([self[:3], arrays])

    @classmethod
    def decoded(cls, content: bytes) -> "Cohort":
        times, (delays, keys, ad_ids, *rest) = msgspec.msgpack.decode(content)
        numbers = [np.frombuffer(data, kind) for kind, data in (delays, keys, *rest)]
        return cls._make([*times, *numbers[:2], np.array(ad_ids, object), *numbers[2:]])


def picture_number(sha256: str | None) -> int:
    return int(sha256[:PICTURE_DIGITS], 16) if sha256 else 0

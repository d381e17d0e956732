"""Clicks and non-clicks of (request value, ad) pairs, which embeddings are too smooth to remember.

An ad is counted alone, with each request category, with each of a history's last ads, and with the last ad
crossed with the one before and with each category but the user. Keys are hashes of the tokens' text, so they
outlive a vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.schema import Schema

RECENT = 3
"""How many of a history's last ads count on their own."""
VALUE_BITS = np.uint64(2**24 - 1)
"""These bits of a key come from the request's value alone, so a deleted user's pairs can be found."""
ODD = np.uint64(0x9E3779B97F4A7C15)

_FILES = ("pair_tokens.npy", "pair_keys.npy", "pair_counts.npy")


def pair_names(schema: Schema) -> tuple[list[str], list[str]]:
    """A name for each of a candidate's pairs, and for each of its flags, in order."""
    users, contexts = ["the user"] * bool(schema.data.user_id), schema.names("request", "category")
    pairs, histories = ["the ad alone", *users, *contexts], schema.names(type="ads")
    recent = {name: [f"{name} {age}" for age in range(RECENT)] for name in histories}
    for name in histories:
        pairs += [*recent[name], *(f"{name} 0 with {other}" for other in (f"{name} 1", *contexts))]
    return pairs, [*users, *histories, *(each for name in histories for each in recent[name])]


def recent_rows(histories: Array) -> Array:
    """[B, H, RECENT]: each history's last known ads, newest first, padded with 0."""
    backwards = histories[:, :, ::-1]
    places = (backwards == 0).argsort(axis=2, kind="stable")[:, :, :RECENT]
    recent = np.zeros((*histories.shape[:2], RECENT), histories.dtype)
    recent[:, :, : places.shape[2]] = np.take_along_axis(backwards, places, 2)
    return recent


@dataclass(frozen=True)
class Pairs:
    """`hashes` has one for each embedding row: 0 for a value that is unknown or missing.

    `keys` are sorted, and end with the largest possible one. `counts` has their non-clicks and clicks.
    """

    has_user: bool
    hashes: Array
    keys: Array
    counts: Array

    @classmethod
    def load(cls, schema: Schema, path: Callable[[str], Path]) -> "Pairs":
        """The arrays are memory-mapped, so every worker on a host shares one copy."""
        arrays = (np.asarray(np.load(path(name), mmap_mode="r")) for name in _FILES)
        return cls(bool(schema.data.user_id), *arrays)

    def save(self, folder: Path) -> None:
        for name, array in zip(_FILES, (self.hashes, self.keys, self.counts), strict=True):
            np.save(folder / name, array)

    def values(self, inputs: Arrays, ad_tokens: Array) -> Array:
        """[B, S]: the hashes of what each request pairs with an ad, or [1, 1] if that is nothing.

        `ad_tokens` has each ad's embedding row.
        """
        parts = [np.full((len(inputs.get("request_categories", inputs.get("recent_rows", [0]))), 1), ODD)]
        if "request_categories" in inputs:
            parts.append(self.hashes.take(inputs["request_categories"]))
        if "recent_rows" in inputs:
            contexts = parts[-1][:, int(self.has_user) if len(parts) > 1 else 1 :]
            for index, rows in enumerate(inputs["recent_rows"].swapaxes(0, 1)):
                places = np.arange(1, RECENT + 1, dtype=np.uint64) + np.uint64(index * RECENT)
                last = _crossed(self.hashes.take(ad_tokens.take(rows)), places)
                parts += [last, _crossed(last[:, :1], np.concatenate([last[:, 1:2], contexts], 1))]
        return np.concatenate(parts, 1)

    def keys_of(self, values: Array, ad_tokens: Array) -> Array:
        """[N, S]. A key with an unknown side is never counted, so looking it up finds nothing."""
        keys: Array = values ^ (self.hashes.take(ad_tokens) & ~VALUE_BITS)[:, None]
        return keys

    @cached_property
    def directory(self) -> tuple[Array, np.uint64]:
        """Where the keys with each prefix begin. Keys are hashes, so most prefixes have one or none."""
        bits = len(self.keys).bit_length() + 1
        shift = np.uint64(64 - bits)
        sizes = np.bincount((self.keys >> shift).astype(np.int64), minlength=1 << bits)
        return (sizes.cumsum() - sizes).astype(np.int32), shift

    def find(self, keys: Array) -> Array:
        """Each key's index. An absent key gets the last, whose counts are zero."""
        wanted, (starts, shift) = keys.ravel(), self.directory
        places = starts.take((wanted >> shift).view(np.int64))
        found = self.keys.take(places)
        behind = np.flatnonzero(found < wanted)
        while len(behind):
            places[behind] = further = places.take(behind) + 1
            found[behind] = there = self.keys.take(further)
            behind = behind[there < wanted.take(behind)]
        return np.where(found == wanted, places, len(self.keys) - 1).reshape(keys.shape)

    def flags(self, inputs: Arrays, ads: Array, request_rows: Array) -> Array:
        """[N, F]: whether the user is new, and whether the ad is in each history, and among its last ads.

        `ads` are the candidates, numbered as the histories number them, with 0 for an unknown ad.
        """
        parts = [np.zeros((len(ads), 0), bool)]
        if self.has_user:
            parts.append((self.hashes.take(inputs["request_categories"][:, :1]) == 0).take(request_rows, 0))
        if "request_histories" in inputs:
            wanted = np.where(ads > 0, ads, -1).astype(np.int32)[:, None, None]
            parts.append((inputs["request_histories"].take(request_rows, 0) == wanted).any(2))
            parts.append((inputs["recent_rows"].take(request_rows, 0) == wanted).reshape(len(ads), -1))
        return np.concatenate(parts, 1, dtype=np.float32)


def _crossed(first: Array, second: Array) -> Array:
    mixed = (first ^ (first >> np.uint64(29))) * ODD + second
    return np.where((first > 0) & (second > 0), (mixed ^ (mixed >> np.uint64(32))) * ODD, np.uint64(0))

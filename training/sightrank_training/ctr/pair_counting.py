"""Counts a log's pairs, so that no row sees its own label, and keeps their number bounded."""

from dataclasses import replace
from hashlib import blake2b
from itertools import islice

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.pairs import ODD, VALUE_BITS, Pairs, recent_rows
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.data.selection import Selection

MAX_PAIRS = 2_000_000

_FOLDS = 10
_BLOCKS_MERGED = 16
_LEAST_COUNT = 0.05
_LAST_KEY = np.array([np.iinfo(np.uint64).max], np.uint64)


def token_hash(name: str, token: str) -> int:
    digest = blake2b(f"{name}\0{token}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") if token else 0


def carried_over(parent: Pairs, name: str | None, gone_users: list[str], share: float) -> Pairs:
    """A share of each of a parent's counts, without the pairs of these users."""
    gone = np.array([token_hash(str(name), user) for user in gone_users], np.uint64) & VALUE_BITS
    stays = ~np.isin(parent.keys & VALUE_BITS, gone) & (parent.counts.sum(1) > _LEAST_COUNT)
    stays[-1] = True
    return replace(parent, keys=parent.keys[stays], counts=parent.counts[stays] * np.float32(share))


def _folds(rows: Arrays) -> Array:
    """Later digits of the draw, since its first ones chose the validation rows."""
    return np.asarray(rows["draw"] * 10_000, np.int64) % _FOLDS


class PairCounter:
    """`pairs` is what a model serves. Its counts are scaled to the nine folds that a counted row sees."""

    def __init__(self, rows: Selection, layout: Layout, inherited: Pairs | None) -> None:
        dataset, spec = rows.dataset, rows.dataset.spec
        self._translation = layout.translation(dataset.vocabularies, dataset.token_count)
        self._ad_tokens, hashes = self._translation[dataset.ad_tokens], np.zeros(len(layout), np.uint64)
        for name in (spec.data.ad_id, *spec.tensors().get("request_categories", ())):
            known = layout.vocabularies[name].rows
            hashes[[*known.values()]] = np.array([token_hash(name, token) for token in known], np.uint64)
        empty = Pairs(bool(spec.data.user_id), hashes, _LAST_KEY, np.zeros((1, 2), np.float32))
        before = replace(inherited, hashes=hashes) if inherited else empty
        self.pairs = before
        self.pairs = replace(before, keys=self._commonest(rows))
        self._by_fold = np.zeros((len(self.pairs.keys), _FOLDS, 2), np.float32)
        for block in rows:
            cells = 2 * (self.pairs.find(self._keys(block)) * np.int64(_FOLDS) + _folds(block)[:, None])
            clicks = block["click"] * block["weight"]
            for column, added in enumerate(((block["weight"] - clicks) / block["rate"], clicks)):
                some = np.flatnonzero(added)
                np.add.at(
                    self._by_fold.ravel(), cells[some].ravel() + column, added[some].repeat(cells.shape[1])
                )
        self._by_fold[-1] = 0
        fresh = np.einsum("pfc->pc", self._by_fold)
        earlier = before.counts.take(before.find(self.pairs.keys), 0)
        self._totals = earlier + fresh
        self.pairs = replace(self.pairs, counts=earlier + fresh * np.float32(1 - 1 / _FOLDS))

    def _keys(self, block: Arrays) -> Array:
        """[B, S], with the last key in place of any that has an unknown side."""
        inputs = {name: self._translation[block[name]] for name in ("request_categories",) if name in block}
        if "request_histories" in block:
            inputs["recent_rows"] = recent_rows(block["request_histories"])
        values, ads = self.pairs.values(inputs, self._ad_tokens), self._ad_tokens[block["ad"]]
        is_known = (values > 0) & (self.pairs.hashes[ads] > 0)[:, None]
        return np.where(is_known, self.pairs.keys_of(values, ads), _LAST_KEY)

    def _commonest(self, rows: Selection) -> Array:
        """The keys with the most rows. Labels have no say, or being kept would give them away."""
        keys, sizes, blocks = self.pairs.keys, self.pairs.counts.sum(1), iter(rows)
        while some := [self._keys(block).ravel() for block in islice(blocks, _BLOCKS_MERGED)]:
            fresh, added = np.unique(np.concatenate(some), return_counts=True)
            # A stable sort merges two sorted runs in one pass.
            order = (keys := np.r_[keys, fresh]).argsort(kind="stable")
            keys, sizes = keys[order], np.r_[sizes, added][order]
            firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
            keys, sizes = keys[firsts], np.add.reduceat(sizes, firsts)
            if len(keys) > MAX_PAIRS:
                # Ties fall by a hash, so that no field loses all of its pairs.
                sizes[-1] = np.inf
                kept = np.sort(np.argpartition((keys * ODD) / 2.0**65 - sizes, MAX_PAIRS)[:MAX_PAIRS])
                keys, sizes = keys[kept], sizes[kept]
        return keys

    def pairs_for(self, layout: Layout) -> Pairs:
        """The pairs for a layout of the same tokens, which may follow more or fewer rows of blocks."""
        return replace(self.pairs, hashes=np.pad(self.pairs.hashes, (len(layout), 0))[-len(layout) :])

    def out_of_fold(self, places: Array, rows: Arrays) -> Array:
        """[B, S, 2]: the counts that rows which were counted may see."""
        own = self._by_fold.reshape(-1, 2).take(places * np.int64(_FOLDS) + _folds(rows)[:, None], 0)
        counts: Array = np.maximum(self._totals.take(places, 0) - own, 0)
        return counts

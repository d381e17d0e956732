"""Which tokens get a row of a model's embedding table, and where. Only training rows decide that."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.clock import DAY
from sightrank.features.vocabulary import Vocabulary
from sightrank_training.ctr.data.dataset import Dataset
from sightrank_training.ctr.data.selection import Selection


@dataclass(frozen=True)
class Layout:
    """`counts` (impressions that used a token) and `last_seen` have an entry for each row of the table."""

    vocabularies: dict[str, Vocabulary]
    counts: Array
    last_seen: Array

    def __len__(self) -> int:
        return len(self.counts)

    def span(self, name: str) -> slice:
        vocabulary = self.vocabularies[name]
        return slice(vocabulary.unknown, vocabulary.unknown + len(vocabulary))

    def translation(self, vocabularies: dict[str, Vocabulary], size: int) -> Array:
        """Maps each of `size` rows of other vocabularies to its row here, or to the unknown row."""
        rows = np.zeros(size, np.int32)
        for name, theirs in vocabularies.items():
            if (ours := self.vocabularies.get(name)) is None:
                continue
            get, unknown = ours.rows.get, ours.unknown
            rows[theirs.unknown] = unknown
            rows[np.fromiter(theirs.rows.values(), np.int64)] = [get(token, unknown) for token in theirs.rows]
        return rows


def lay_out(
    rows: Selection, ads: Arrays, first_row: int, parent: Layout | None, forget: Callable[[str], bool] | None
) -> Layout:
    """Gives a row to each token with enough support, and to a parent's tokens.

    With `forget`, a parent's stale tokens go, and so do the users for whom it is true.
    """
    dataset, data = rows.dataset, rows.dataset.spec.data
    counts, last_seen, ads_with = _count(rows, ads)
    oldest = (
        rows.summary.last_time - dataset.spec.train.forget_after_days * DAY
        if data.time and forget
        else -np.inf
    )
    vocabularies, all_counts, all_seen = {}, [np.zeros(first_row)], [np.zeros(first_row)]
    for name, growing in dataset.vocabularies.items():
        tokens, provisional = list(growing.rows), np.fromiter(growing.rows.values(), np.int64)
        mine, seen = counts[provisional], last_seen[provisional]
        keep = _support(dataset, name, mine, ads_with[provisional])
        if parent and name in parent.vocabularies:
            inherited = parent.vocabularies[name].rows
            absent = [token for token in inherited if token not in growing.rows]
            tokens += absent
            mine, seen, keep = (np.pad(array, (0, len(absent))) for array in (mine, seen, keep))
            before = np.array([inherited.get(token, 0) for token in tokens], np.int64)
            if name == data.user_id and forget:
                before[np.array([*map(forget, tokens)], bool)] = 0
            seen = np.where(mine > 0, seen, parent.last_seen[before])
            mine = mine + parent.counts[before]
            keep |= (before > 0) & (seen >= oldest)
        vocabulary = vocabularies[name] = Vocabulary(sum(map(len, all_counts)), growing.is_list)
        vocabulary.extend([tokens[place] for place in np.flatnonzero(keep).tolist()])
        all_counts.append(np.r_[0, mine[keep]])
        all_seen.append(np.r_[0, seen[keep]])
    return Layout(vocabularies, np.concatenate(all_counts).astype(np.float32), np.concatenate(all_seen))


def _support(dataset: Dataset, name: str, rows: Array, ads: Array) -> Array:
    """Which tokens are common enough for a row of their own. The others train the unknown row."""
    spec = dataset.spec
    if name in (spec.data.ad_id, spec.data.user_id):
        return rows > 0
    feature = spec.features[name]
    if feature.side != "ad":
        return rows >= 2
    return ads >= feature.kind.min_ads


def _count(rows: Selection, ads: Arrays) -> tuple[Array, Array, Array]:
    """For each provisional row: the impressions that use it, when one last did, and the ads that have it."""
    size = rows.dataset.token_count
    counts, last_seen, ads_with = np.zeros(size), np.full(size, -np.inf), np.zeros(size, np.int64)
    impressions = rows.summary.impressions
    ad_seen = np.full(len(impressions), -np.inf)

    def spread(values: Array, tokens: Array) -> Array:
        return values.repeat(tokens[0].size)

    for block in rows:
        np.maximum.at(ad_seen, block["ad"], block["time"])
        for tokens in (array for name, array in block.items() if name in rows.dataset.token_tensors):
            np.add.at(counts, tokens.ravel(), spread(block["impressions"].astype(np.float64), tokens))
            np.maximum.at(last_seen, tokens.ravel(), spread(block["time"], tokens))
    spec = rows.dataset.spec
    for name, features in spec.tensors("ad").items():
        if name not in rows.dataset.token_tensors:
            continue
        tokens = ads[name]
        np.add.at(counts, tokens.ravel(), spread(impressions, tokens))
        for feature, column in zip(features, tokens[impressions > 0].swapaxes(0, 1), strict=True):
            counted = np.unique(column, axis=0) if spec.inputs[feature].kind.copies_count_once else column
            np.add.at(ads_with, counted.ravel(), 1)
        np.maximum.at(last_seen, tokens.ravel(), spread(ad_seen, tokens))
    return counts, last_seen, ads_with

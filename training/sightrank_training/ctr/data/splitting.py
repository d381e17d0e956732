"""Holds out rows and whole ads. Held-out rows alone cannot show that a model has memorised its ads."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank_training.ctr.data.selection import Newest, Selection

_ROW_SHARE = 0.1
_AD_SHARE = 0.12
_MAX_HELD_OUT_ROWS = 150_000


class Split(NamedTuple):
    training: Selection
    validation: Selection
    newest_from: float
    """Validation rows from before this time are those of held-out ads."""


def split(rows: Selection, hold_out_ads: bool) -> Split:
    dataset, spec = rows.dataset, rows.dataset.spec
    most = _MAX_HELD_OUT_ROWS / rows.summary.rows
    share = min(_ROW_SHARE, most)
    by_time = spec.data.time and spec.data.split != "random"
    held_rows, cutoff, _ = rows.newest(share) if by_time else Newest(lambda b: b["draw"] < share, -np.inf, 0)
    held_ads = _choose_ads(rows, min(_AD_SHARE, most) if hold_out_ads else 0)

    def is_held_out(block: Arrays) -> Array:
        held: Array = held_rows(block) | held_ads[block["ad"]]
        return held

    training, validation = rows.without(is_held_out), rows.where(is_held_out)
    if not spec.names(type="ads"):
        return Split(training, validation, cutoff)

    def pairs(users: Array, ads: Array) -> Array:
        keys: Array = users.astype(np.int64) << 32 | dataset.ad_tokens[ads]
        return keys

    clicks = [pairs(dataset.users(block), block["ad"])[block["click"] > 0] for block in validation]
    held_clicks = np.unique(np.concatenate([[np.iinfo(np.int64).max], *clicks]))
    held_clicks = held_clicks[held_clicks >= 0]

    def without_held_clicks(block: Arrays) -> Arrays:
        """A click appears in its user's later histories, which would give its label away."""
        histories = block["request_histories"]
        keys = pairs(dataset.users(block)[:, None, None], histories)
        leaks = held_ads[histories] | (held_clicks[held_clicks.searchsorted(keys)] == keys)
        return block | {"request_histories": histories * ~leaks}

    def without_held_ads(block: Arrays) -> Arrays:
        """The final model will know most ads in a history, so calibration must not see these as new."""
        histories = block["request_histories"]
        return block | {"request_histories": histories * ~held_ads[histories]}

    return Split(
        replace(training, edit=without_held_clicks), replace(validation, edit=without_held_ads), cutoff
    )


def _choose_ads(rows: Selection, share: float) -> Array:
    """Marks which of `Dataset.ads` are held out. It skips any ad that would dominate the held-out rows."""
    dataset, budget = rows.dataset, share * rows.summary.impressions.sum()
    impressions = np.bincount(dataset.ad_tokens, rows.summary.impressions)
    eligible = np.flatnonzero((impressions > 0) & (impressions <= budget / 3))
    order = np.random.default_rng(dataset.spec.train.seed).permutation(eligible)
    order = order[: int(2 * share * np.count_nonzero(impressions))]
    return np.isin(dataset.ad_tokens, order[impressions[order].cumsum() <= budget])

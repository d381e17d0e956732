"""Holds out rows and whole ads. Held-out rows alone cannot show that a model has memorised its ads."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array, Arrays
from sightrank.features.ads import text_of
from sightrank_training.ctr.data.requests import rival_rows, whole_requests
from sightrank_training.ctr.data.selection import Newest, Selection

_ROW_SHARE = 0.1
_AD_SHARE = 0.12
_MAX_HELD_OUT_ROWS = 150_000


class Split(NamedTuple):
    training: Selection
    validation: Selection
    newest_from: float
    """Validation rows from before this time are there for the sake of held-out ads."""


def split(rows: Selection, hold_out_ads: bool) -> Split:
    dataset, spec = rows.dataset, rows.dataset.spec
    most = _MAX_HELD_OUT_ROWS / rows.summary.rows
    share, rivals = min(_ROW_SHARE, most), rival_rows(rows)
    by_time = spec.data.time and spec.data.split != "random"
    drawn = Newest(lambda block: block["draw"] < share / rivals, -np.inf, 0)
    held_rows, cutoff, _ = rows.newest(share) if by_time else drawn
    held_ads = _choose_ads(rows, min(_AD_SHARE, most) / rivals if hold_out_ads else 0)

    def is_chosen(block: Arrays) -> Array:
        chosen: Array = held_rows(block) | held_ads[block["ad"]]
        return chosen

    # Where a request has one click, the rows of it that stayed would tell against those that went.
    is_held_out = whole_requests(rows, is_chosen) if rivals > 1 else is_chosen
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
        places, kept = np.flatnonzero(histories), histories.copy()
        ads = histories.take(places)
        keys = pairs(dataset.users(block).take(places // math.prod(histories.shape[1:])), ads)
        kept.put(places[held_ads[ads] | (held_clicks[held_clicks.searchsorted(keys)] == keys)], 0)
        return block | {"request_histories": kept}

    def without_held_ads(block: Arrays) -> Arrays:
        """The final model will know most ads in a history, so calibration must not see these as new."""
        histories = block["request_histories"]
        return block | {"request_histories": histories * ~held_ads[histories]}

    training = replace(training, edit=without_held_clicks)
    return Split(training, replace(validation, edit=without_held_ads), cutoff)


def _choose_ads(rows: Selection, share: float) -> Array:
    """Marks which of `Dataset.ads` are held out. It skips any ad that would dominate the held-out rows."""
    dataset, budget = rows.dataset, share * rows.summary.impressions.sum()
    groups = _twins(rows, budget / 3)
    impressions = np.bincount(groups, rows.summary.impressions)
    eligible = np.flatnonzero((impressions > 0) & (impressions <= budget / 3))
    order = np.random.default_rng(dataset.spec.train.seed).permutation(eligible)
    order = order[: int(2 * share * np.count_nonzero(impressions))]
    return np.isin(groups, order[impressions[order].cumsum() <= budget])


def _twins(rows: Selection, most_impressions: float) -> Array:
    """Numbers `Dataset.ads` so that those with one picture and text agree, unless they are too common.

    A twin in training would make a held-out ad look easier than a new one is.
    """
    dataset, texts = rows.dataset, rows.dataset.spec.names(type="sentence")
    firsts: dict[tuple[str | None, ...], int] = {}
    groups = np.arange(dataset.ad_tokens.max() + 1)
    for ad, token in zip(dataset.ads, dataset.ad_tokens.tolist(), strict=True):
        if any(creative := (ad.image_sha256, *(text_of(ad, name) for name in texts))):
            groups[token] = firsts.setdefault(creative, token)
    groups = groups[dataset.ad_tokens]
    is_common = np.bincount(groups, rows.summary.impressions)[groups] > most_impressions
    return np.where(is_common, dataset.ad_tokens, groups)

"""Learns how sure a model may be of each ad, which sets how fast live clicks correct it."""

import numpy as np
import torch
from torch.distributions import NegativeBinomial

from sightrank.arrays import Array
from sightrank.evaluation import Predictions
from sightrank.features.ads import trained_row
from sightrank.features.vocabulary import Vocabulary
from sightrank.registry.ad_priors import DEFAULT_STRENGTH, AdPriors
from sightrank_training.ctr.data.selection import Selection

_STRENGTHS = np.geomspace(1, 16, 41)
_SHIFT_STEPS = 20
_KEPT_BY_A_WARM_START = 0.9


def new_ad_strength(validation: Predictions) -> float:
    """The likeliest prior strength, given how far the held-out ads' clicks fell from the model's guesses."""
    new = validation.where(validation.is_new)
    if not new.clicks:
        return DEFAULT_STRENGTH
    _, ads = np.unique(new.ad, return_inverse=True)
    clicks, expected = (np.bincount(ads, new.weight * column) for column in (new.click, new.pctr))
    expected *= clicks.sum() / expected.sum()
    strengths = torch.from_numpy(_STRENGTHS[:, None])
    counts = NegativeBinomial(strengths, logits=(torch.from_numpy(expected) / strengths).log())
    likelihood = counts.log_prob(torch.from_numpy(clicks.round())).sum(1).numpy()
    belief = -0.5 * np.log(_STRENGTHS / DEFAULT_STRENGTH) ** 2
    return float(_STRENGTHS[(likelihood + belief).argmax()])


def ad_clicks(rows: Selection, ids: Vocabulary, parent: tuple[Vocabulary, AdPriors] | None) -> Array:
    """The clicks behind each row of `ids`, with most of those that a parent had seen."""
    places = np.array([trained_row(ad, ids) for ad in rows.dataset.ads]).clip(ids.unknown) - ids.unknown
    clicks = np.zeros(len(ids), np.float32)
    for block in rows:
        np.add.at(clicks, places[block["ad"]], block["click"] * block["impressions"])
    if parent:
        their_ids, priors = parent
        theirs = np.array([their_ids.rows.get(token, their_ids.unknown) for token in ids.rows], np.int64)
        clicks[1:] += _KEPT_BY_A_WARM_START * priors.clicks[theirs - their_ids.unknown]
    clicks[0] = 0
    return clicks


def winners_lift(rows: Predictions, strengths: Array) -> float:
    """How many times their predicted clicks the rows get only because better ads were shown more.

    The rest is a shift common to all ads. It is told by letting no ad count for more than its prior's
    strength, which `strengths` gives for each row.
    """
    _, firsts, ads = np.unique(rows.ad, return_index=True, return_inverse=True)
    clicks, expected = (np.bincount(ads, rows.weight * column) for column in (rows.click, rows.pctr))
    if not clicks.any():
        return 1.0
    shift = ratio = clicks.sum() / expected.sum()
    for _ in range(_SHIFT_STEPS):
        weights = strengths[firsts] / (strengths[firsts] + shift * expected)
        shift = (weights @ clicks) / (weights @ expected)
    return float(ratio / shift)

"""Finds numbers that were computed from the log's own clicks, such as each user's click rate.

Clicks are partly chance, and nothing known beforehand can explain that part. So a number that is fixed for
each user, and predicts the users' click rates more closely than chance allows, was computed from them.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sightrank.arrays import Array
from sightrank_pipelines.draft.columns import Column
from sightrank_pipelines.draft.guess import Guess
from sightrank_pipelines.draft.outcomes import Outcomes, Totals

_MIN_KEYS = 25
_STANDARD_ERRORS = 3.5
_MIN_SHARE_OF_CHANCE = 0.3
"""Rows of one key can differ by design, as a request's positions do, which leaves a little less to chance."""
_KEYS_PER_BEND, _MAX_BENDS = 25, 6


def leaks(
    log: Sequence[Column], ids: Sequence[Column], ads: Sequence[Column], outcomes: Outcomes
) -> dict[Column, Guess]:
    """Judges both files' columns. `ids` are the log's IDs. Both they and `ads` start with the ad's ID."""
    log_keys, ad_keys = _keys_of(log, ids), _keys_of(ads[1:], ads[:1])
    needed = {key for keys in log_keys.values() for key in keys}
    totals = outcomes.totals(needed | {ids[0]} if ad_keys else needed)
    if ad_keys:
        listed = totals[ids[0]].by(ads[0].rows_of(ids[0].values), len(ads[0].codes))
        totals |= {key: listed.by(key.codes, len(key.values)) for keys in ad_keys.values() for key in keys}
    found = {column: _leak(column, keys, ids, totals) for column, keys in (log_keys | ad_keys).items()}
    return {column: guess for column, guess in found.items() if guess}


def _keys_of(columns: Sequence[Column], ids: Sequence[Column]) -> dict[Column, list[Column]]:
    """The keys that fix each number. It comes last itself, and so stands for keys that the file lacks."""
    keys = [key for key in (*ids, *columns) if len(key.values) >= _MIN_KEYS]
    numbers = [c for c in columns if c.is_numeric and len(c.values) > 1 and not c.mentions("id")]
    found = {
        column: [key for key in keys if key is not column and _fixes(key, column, key in ids)]
        + [column] * (column in keys and not column.is_unique)
        for column in numbers
    }
    return {column: keys for column, keys in found.items() if keys}


def _fixes(key: Column, column: Column, is_id: bool) -> bool:
    """An ID that never repeats, as in the ads file, fixes every column."""
    return (is_id and len(key.values) == key.filled.sum()) or column.is_fixed_by(key)


def _leak(
    column: Column, keys: Sequence[Column], ids: Sequence[Column], totals: Mapping[Column, Totals]
) -> Guess | None:
    for key in keys:
        numbers = np.full(len(key.values), np.nan)
        numbers[key.codes[key.filled]] = column.numbers[key.filled]
        # An honest count of earlier clicks also tells how many clicks each of its own values has.
        is_itself = key is column or (key not in ids and key.is_numeric and key.is_fixed_by(column))
        if beats_chance(numbers, totals[key], may_count=not is_itself):
            whose = "its rows'" if is_itself else f"each {key.name}'s"
            reason = (
                f"it leaks the label: it matches {whose} clicks in this log more closely than anything "
                "known beforehand could; compute it from before the log"
            )
            return Guess(column.name, reason, sure=False)
    return None


def beats_chance(numbers: Array, totals: Totals, may_count: bool = True) -> bool:
    """Whether a curve through each key's number leaves less of the keys' click rates than chance must.

    With `may_count` the curve is also divided by the impressions, which fits counts and smoothed rates.
    """
    known = np.isfinite(numbers) & (totals.shown >= 2)
    numbers, clicks, shown = numbers[known], totals.clicks[known], totals.shown[known]
    # Where every key has as many clicks, such as one for each request, they were not left to chance.
    if len(numbers) < _MIN_KEYS or not np.ptp(clicks):
        return False
    rates = clicks / shown
    chance = rates * (1 - rates) * shown / (shown - 1)
    curves, inverse = _curves(numbers), (shown.min() / shown)[:, None]
    errors, freedom = _fit(np.hstack([curves, curves * inverse]) if may_count else curves, rates, shown)
    plain_errors, plain_freedom = _fit(np.hstack([np.ones_like(inverse), inverse]), rates, shown)
    least = min(chance @ freedom, plain_errors.sum() * freedom.sum() / plain_freedom.sum())
    variance = max(((errors - chance * freedom) ** 2).sum(), 2 * freedom.sum() * chance.mean() ** 2)
    margin = max(_STANDARD_ERRORS * math.sqrt(variance), _MIN_SHARE_OF_CHANCE * totals.coverage * least)
    return bool(chance.any() and errors.sum() < least - margin)


def _curves(numbers: Array) -> Array:
    """A basis of lines that bend at quantiles, so that a rate is found under a logarithm too."""
    bends = min(len(numbers) // _KEYS_PER_BEND, _MAX_BENDS)
    knots = np.unique(np.quantile(np.unique(numbers), np.linspace(0, 1, bends + 2)))
    return np.stack([np.interp(numbers, knots, peak) for peak in np.eye(len(knots))], axis=1)


def _fit(curves: Array, rates: Array, shown: Array) -> tuple[Array, Array]:
    """Gives each key's squared error in a weighted least-squares fit, and its degree of freedom."""
    scale = np.sqrt(shown)
    basis, strengths, _ = np.linalg.svd(curves * scale[:, None], full_matrices=False)
    basis, target = basis[:, strengths > 1e-9 * strengths[0]], rates * scale
    return (target - basis @ (basis.T @ target)) ** 2, 1 - (basis**2).sum(axis=1)

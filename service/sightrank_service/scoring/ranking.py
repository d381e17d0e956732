"""Ranks scored candidates by eCPM."""

from collections.abc import Callable, Sequence
from itertools import chain, count

import numpy as np
from msgspec import Struct

from sightrank.api import Result, ScoreRequest
from sightrank.arrays import Array
from sightrank.registry.ad_priors import corrected
from sightrank_service.scoring.ad_tables import ACTIVE, DELETED, PAUSED
from sightrank_service.scoring.query import Query

_STABLE_SORT_UP_TO = 150


class Scored(Struct, gc=False):
    """Every query's candidates, one after another. `factors` are the live corrections, if there are any."""

    rows: Array
    states: Array
    model_pctr: Array
    factors: Array | None


class Ranking(Struct, gc=False):
    """`order` holds the ranked candidates' indices in the request, and the rest is in that order.

    `model_pctr`, `bids` and `factors` are packed as a `Recording` keeps them.
    """

    results: list[Result]
    ad_ids: list[str]
    order: Array
    model_pctr: bytes
    bids: bytes
    factors: bytes
    unknown_ads: list[str]
    deleted_ads: list[str]
    paused_ads: list[str]


def rank_all(
    queries: Sequence[Query], starts: list[int], scored: Scored, spreads_of: Callable[[Array], Array]
) -> list[Ranking]:
    """`starts` says where each query's candidates begin. `spreads_of` says how unsure rows' rates are."""
    rows, states, factors = scored.rows, scored.states, scored.factors
    pctr = scored.model_pctr if factors is None else corrected(scored.model_pctr, factors)
    bids = np.fromiter(chain.from_iterable(query.bids for query in queries), np.float64, len(pctr))
    ecpm, spans = 1000 * pctr * bids, [*map(slice, starts, starts[1:])]
    all_ordinary = np.count_nonzero(rows) == len(rows) and not np.count_nonzero(states)  # quicker than all()
    orders = []
    for query, span in zip(queries, spans, strict=True):
        values = ecpm[span]
        if query.cpm_indices:
            values[query.cpm_indices] = bids[span][query.cpm_indices]
        hoped = _optimistic(query, values, spreads_of(rows[span])) if query.request.explore else values
        its_states = None if all_ordinary else states[span]
        orders.append(_ranked(query.request, _best_first(hoped), values, its_states))

    # Each column is gathered once for all the queries, since a call into NumPy costs more than its work.
    places = np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])
    rates, prices = pctr.take(places).tolist(), ecpm.take(places).tolist()
    model_rates, ranked_bids = scored.model_pctr.take(places).tobytes(), bids.take(places).tobytes()
    applied, rankings, end = b"" if factors is None else factors.take(places).tobytes(), [], 0
    for query, span, order in zip(queries, spans, orders, strict=True):
        start, end, ad_ids = end, end + len(order), query.ad_ids
        ranked_ids = [ad_ids[index] for index in order.tolist()]
        results = [*map(Result, ranked_ids, count(1), rates[start:end], prices[start:end])]
        if query.request.explore:
            for result, spread in zip(results, spreads_of(rows[span][order]).tolist(), strict=True):
                result.pctr_sd = result.pctr * spread
        doubles, floats = slice(8 * start, 8 * end), slice(4 * start, 4 * end)
        packed = model_rates[doubles], ranked_bids[doubles], applied[floats]
        unusual = ([], [], []) if all_ordinary else _unusual(ad_ids, rows[span], states[span])
        rankings.append(Ranking(results, ranked_ids, order, *packed, *unusual))
    return rankings


def _ranked(request: ScoreRequest, order: Array, ecpm: Array, states: Array | None) -> Array:
    """Keeps the active candidates that pass the floor, up to `top_k`."""
    if states is not None:
        order = order[states[order] == ACTIVE]
    if request.floor_cpm:
        order = order[ecpm[order] >= request.floor_cpm]
    return order[: request.top_k] if request.top_k else order


def _unusual(ad_ids: list[str], rows: Array, states: Array) -> tuple[list[str], list[str], list[str]]:
    """The unknown, the deleted and the paused ads."""
    unknown = _named(ad_ids, (rows == 0) & (states == ACTIVE))
    return unknown, _named(ad_ids, states == DELETED), _named(ad_ids, states == PAUSED)


def _optimistic(query: Query, ecpm: Array, spreads: Array) -> Array:
    """The eCPMs if each rate were `explore` standard deviations higher. A CPM bid's stays as it is."""
    hoped: Array = ecpm * (1 + query.request.explore * spreads)
    hoped[query.cpm_indices] = ecpm[query.cpm_indices]
    return hoped


def _best_first(values: Array) -> Array:
    """Ties keep their order. The unstable sort is four times faster, so it is tried first on long lists."""
    if len(values) > _STABLE_SORT_UP_TO:
        ranked = values.take(order := values.argsort()[::-1])
        if (ranked[1:] != ranked[:-1]).all():
            return order
    return (-values).argsort(kind="stable")


def _named(ad_ids: list[str], chosen: Array) -> list[str]:
    return [*dict.fromkeys(ad_ids[index] for index in chosen.nonzero()[0].tolist())]

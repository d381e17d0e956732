"""Ranks scored candidates by eCPM."""

from collections.abc import Callable, Sequence
from itertools import chain, count

import numpy as np
from msgspec import Struct

from sightrank.api import Result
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
    """`order` holds the ranked candidates' indices in the request. The other arrays are in that order."""

    results: list[Result]
    ad_ids: list[str]
    order: Array
    pctr: Array
    model_pctr: Array
    factors: Array | None
    bids: Array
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
    ecpm = 1000 * pctr * bids
    all_ordinary = np.count_nonzero(rows) == len(rows) and not np.count_nonzero(states)  # quicker than all()
    rankings = []
    for query, start, end in zip(queries, starts, starts[1:], strict=False):
        request, ad_ids, values = query.request, query.ad_ids, ecpm[start:end]
        if query.cpm_indices:
            values[query.cpm_indices] = bids[start:end][query.cpm_indices]
        spreads = spreads_of(rows[start:end]) if request.explore else None
        order = _best_first(values if spreads is None else _optimistic(query, values, spreads))
        if all_ordinary:
            unknown, deleted, paused = [], [], []
        else:
            is_active = (its_states := states[start:end]) == ACTIVE
            unknown = _named(ad_ids, (rows[start:end] == 0) & is_active)
            deleted, paused = _named(ad_ids, its_states == DELETED), _named(ad_ids, its_states == PAUSED)
            if deleted or paused:
                order = order[is_active[order]]
        if request.floor_cpm:
            order = order[values[order] >= request.floor_cpm]
        if request.top_k:
            order = order[: request.top_k]
        ranked_ids = [ad_ids[index] for index in order.tolist()]
        ranked_pctr, ranked_bids = pctr[start:end][order], bids[start:end][order]
        results = [*map(Result, ranked_ids, count(1), ranked_pctr.tolist(), values[order].tolist())]
        if spreads is not None:
            for result, deviation in zip(results, (ranked_pctr * spreads[order]).tolist(), strict=True):
                result.pctr_sd = deviation
        model_pctr = ranked_pctr if factors is None else scored.model_pctr[start:end].take(order)
        applied = None if factors is None else factors[start:end].take(order)
        ranked = results, ranked_ids, order, ranked_pctr, model_pctr, applied, ranked_bids
        rankings.append(Ranking(*ranked, unknown, deleted, paused))
    return rankings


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

"""Ranks scored candidates by eCPM."""

from collections.abc import Sequence
from itertools import chain, count

import numpy as np
from msgspec import Struct

from sightrank.api import Result
from sightrank.arrays import Array
from sightrank_service.scoring.query import Query

_STABLE_SORT_UP_TO = 150


class Ranking(Struct, gc=False):
    """`order` holds the ranked candidates' indices in the request. The other arrays are in that order."""

    results: list[Result]
    ad_ids: list[str]
    order: Array
    pctr: Array
    bids: Array
    unknown_ads: list[str]
    deleted_ads: list[str]


def rank_all(
    queries: Sequence[Query], starts: list[int], pctr: Array, rows: Array, deleted: Array
) -> list[Ranking]:
    """The arrays hold every query's candidates, and `starts` says where each query's begin."""
    bids = np.fromiter(chain.from_iterable(query.bids for query in queries), np.float64, len(pctr))
    ecpm = 1000 * pctr * bids
    all_ordinary = np.count_nonzero(rows) == len(rows) and not np.count_nonzero(deleted)  # quicker than all()
    rankings = []
    for query, start, end in zip(queries, starts, starts[1:], strict=False):
        request, ad_ids, values = query.request, query.ad_ids, ecpm[start:end]
        if query.cpm_indices:
            values[query.cpm_indices] = bids[start:end][query.cpm_indices]
        order = _best_first(values)
        unknown: list[str] = []
        withdrawn: list[str] = []
        if not all_ordinary:
            unknown = _named(ad_ids, rows[start:end] == 0)
            if withdrawn := _named(ad_ids, deleted[start:end]):
                order = order[~deleted[start:end][order]]
        if request.floor_cpm:
            order = order[values[order] >= request.floor_cpm]
        if request.top_k:
            order = order[: request.top_k]
        ranked_ids = [ad_ids[index] for index in order.tolist()]
        ranked_pctr, ranked_bids = pctr[start:end][order], bids[start:end][order]
        results = [*map(Result, ranked_ids, count(1), ranked_pctr.tolist(), values[order].tolist())]
        rankings.append(Ranking(results, ranked_ids, order, ranked_pctr, ranked_bids, unknown, withdrawn))
    return rankings


def _best_first(values: Array) -> Array:
    """Ties keep their order. The unstable sort is four times faster, so it is tried first on long lists."""
    if len(values) > _STABLE_SORT_UP_TO:
        ranked = values.take(order := values.argsort()[::-1])
        if (ranked[1:] != ranked[:-1]).all():
            return order
    return (-values).argsort(kind="stable")


def _named(ad_ids: list[str], chosen: Array) -> list[str]:
    return [*dict.fromkeys(ad_ids[index] for index in chosen.nonzero()[0].tolist())]

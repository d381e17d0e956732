"""Scores and ranks requests, several at a time, so that they share each step's fixed costs."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, count, pairwise
from time import perf_counter
from typing import Any

import numpy as np
from msgspec import Struct

from sightrank.api import Result
from sightrank.arrays import Array, Arrays, sigmoid
from sightrank.parallel import batched
from sightrank.storage.workspace import Workspace
from sightrank_service.scoring.model import Model
from sightrank_service.scoring.query import Query

SMALL_REQUEST = 16
"""Up to this many candidates, requests share one run of the graph; past it each has its own."""

_STABLE_SORT_UP_TO = 150
_NO_FEATURES: dict[str, Any] = {}


class Ranking(Struct, gc=False):
    """`order` holds the ranked candidates' places in the request, and `pctr` their click rates."""

    results: list[Result]
    ad_ids: list[str]
    order: Array
    pctr: Array
    bids: Array
    unknown_ads: list[str]
    deleted_ads: list[str]


class Scorer:
    """A model with its ad_tables, which has seen every change up to `change`."""

    def __init__(self, workspace: Workspace, model_id: str, pause: Callable[[], None]) -> None:
        self.model = Model(workspace, model_id, pause)
        self.ad_tables = self.model.new_ad_tables(workspace.ads.count())
        self.change = -1
        self._ads = workspace.ads
        self._user_column = self.model.card.spec.data.user_id
        self.request_features = frozenset(self.model.card.spec.names("request"))

    def catch_up(self, head: int, pause: Callable[[], None], step: int) -> None:
        steps = (
            ads for page in self._ads.changed(self.change, head, 8 * step) for ads in batched(page, step)
        )
        for ads, following in pairwise(chain(steps, [[]])):
            pause()
            parts = self.model.ad_parts(ads)
            self.ad_tables.reserve(len(ads))
            with self.ad_tables.lock:
                self.ad_tables.put([ad.ad_id for ad in ads], parts, [ad.deleted for ad in ads])
                self.change = following[0].change - 1 if following else head
        self.change = head

    def rank(
        self, queries: Sequence[Query], time_stage: Callable[[str, float], None]
    ) -> tuple[int, list[Ranking]]:
        """Also gives the ad_tables's change. The queries must all be small, or all not."""
        started = perf_counter()
        counts = [len(query.ad_ids) for query in queries]
        starts = [0, *accumulate(counts)]
        ad_ids = [*chain.from_iterable(query.ad_ids for query in queries)]
        with self.ad_tables.lock:
            change, rows = self.change, self.ad_tables.index.find(ad_ids)
            deleted = self.ad_tables.deleted.take(rows)
            request, candidates = self._encode(queries)
            encoded = perf_counter()
            pctr = sigmoid(self._logits(request, candidates | {"candidates": rows}, counts, starts))
        scored = perf_counter()
        rankings = _rank(queries, starts, pctr, rows, deleted)
        time_stage("features", (encoded - started) / len(queries))
        time_stage("model", (scored - encoded) / len(queries))
        time_stage("ranking", (perf_counter() - scored) / len(queries))
        return change, rankings

    def _encode(self, queries: Sequence[Query]) -> tuple[Arrays, Arrays]:
        feature_map, user = self.model.feature_map, self._user_column
        records = [query.features | {user: query.user_id} if user else query.features for query in queries]
        request = feature_map.encode("request", records, self.ad_tables.locate)
        if not feature_map.groups["candidate"]:
            return request, {}
        features = [c.features or _NO_FEATURES for query in queries for c in query.request.candidates]
        return request, feature_map.encode("candidate", features)

    def _logits(self, request: Arrays, candidates: Arrays, counts: list[int], starts: list[int]) -> Array:
        tables = self.ad_tables.tables
        if not starts[-1]:
            return np.zeros(0, np.float32)
        if counts[0] <= SMALL_REQUEST:
            owners = {"owners": np.arange(len(counts)).repeat(counts)} if request else {}
            return self.model.score_rows(tables | request | candidates | owners)
        logits = []
        for index in range(len(counts)):
            inputs = {name: array[index : index + 1] for name, array in request.items()}
            inputs |= {name: array[starts[index] : starts[index + 1]] for name, array in candidates.items()}
            logits.append(self.model.score_request(tables | inputs))
        return np.concatenate(logits)


def _rank(
    queries: Sequence[Query], starts: list[int], pctr: Array, rows: Array, deleted: Array
) -> list[Ranking]:
    bids = np.fromiter(chain.from_iterable(query.bids for query in queries), np.float64, len(pctr))
    ecpm = 1000 * pctr * bids
    all_ordinary = bool(rows.all()) and not deleted.any()
    rankings = []
    for query, start, end in zip(queries, starts, starts[1:], strict=False):
        request, ad_ids, values = query.request, query.ad_ids, ecpm[start:end]
        if query.cpm_places:
            values[query.cpm_places] = bids[start:end][query.cpm_places]
        order = _best_first(values)
        unknown_ads: list[str] = []
        deleted_ads: list[str] = []
        if not all_ordinary:
            unknown_ads = _named(ad_ids, rows[start:end] == 0)
            if deleted_ads := _named(ad_ids, deleted[start:end]):
                order = order[~deleted[start:end][order]]
        if request.floor_cpm:
            order = order[values[order] >= request.floor_cpm]
        if request.top_k:
            order = order[: request.top_k]
        ranked_ids = [ad_ids[place] for place in order.tolist()]
        ranked_pctr = pctr[start:end].take(order)
        results = [*map(Result, ranked_ids, count(1), ranked_pctr.tolist(), values.take(order).tolist())]
        ranked_bids = bids[start:end].take(order)
        rankings.append(
            Ranking(results, ranked_ids, order, ranked_pctr, ranked_bids, unknown_ads, deleted_ads)
        )
    return rankings


def _best_first(values: Array) -> Array:
    """Ties keep their order. The vectorised sort is four times quicker but unstable, and ties are rare."""
    if len(values) > _STABLE_SORT_UP_TO:
        ranked = values.take(order := values.argsort()[::-1])
        if (ranked[1:] != ranked[:-1]).all():
            return order
    return (-values).argsort(kind="stable")


def _named(ad_ids: list[str], chosen: Array) -> list[str]:
    return [*dict.fromkeys(ad_ids[place] for place in chosen.nonzero()[0].tolist())]

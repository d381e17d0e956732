"""Scores and ranks requests, several at a time, so that they share each step's fixed costs."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, compress, pairwise
from time import perf_counter, time
from typing import Any

import numpy as np

from sightrank.arrays import Array, Arrays, sigmoid
from sightrank.features.types import Lookups, Time
from sightrank.parallel import batched
from sightrank.storage.ads import Ad
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.pacing import Throttle
from sightrank_service.scoring.ad_tables import ACTIVE, DELETED, PAUSED
from sightrank_service.scoring.corrections import Corrections
from sightrank_service.scoring.feature_health import count_values
from sightrank_service.scoring.index import hashes_of
from sightrank_service.scoring.model import Model
from sightrank_service.scoring.query import Query
from sightrank_service.scoring.ranking import Ranking, Scored, rank_all

_SMALL_REQUEST, _SMALL_WITH_A_DOT_PRODUCT = 16, 200
_MIN_DEAD_ROWS = 2_000
_NO_FEATURES: dict[str, Any] = {}


class Scorer:
    """A model with its ad tables, which hold every change up to `catalogue_version`."""

    def __init__(self, workspace: Workspace, model_id: str, pause: Callable[[], None]) -> None:
        self.model = Model(workspace, model_id, pause)
        self.ad_tables = self.model.new_ad_tables(workspace.ads.count())
        self.corrections = Corrections(workspace.evidence, model_id, self.ad_tables)
        self.catalogue_version, self._sampling = -1, Throttle(share=0.003, longest_rest_seconds=1)
        self._ads, self._lookups = workspace.ads, Lookups(self.ad_tables.locate)
        self._user_column = self.model.card.schema.data.user_id
        is_cheap = self.model.card.kind in ("factorized", "two_tower", "lr")
        self.small_request = _SMALL_WITH_A_DOT_PRODUCT if is_cheap else _SMALL_REQUEST
        """Up to this many candidates, requests share one run of the graph; past it each has its own."""
        schema = self.model.card.schema
        self._times = schema.names("request", "time")
        self._time_feature = next((name for name in self._times if name == schema.data.time), "")
        self.request_features = {n for n, f in schema.features.items() if f.side == "request"} - {
            schema.data.time
        }
        """Those that a profile may supply."""

    def catch_up(self, head: int, pause: Callable[[], None], step: int) -> None:
        """Applies the ads' changes up to `head`, calling `pause` after every `step` ads."""
        pages, tables, gone = self._ads.changed(self.catalogue_version, head, 8 * step), self.ad_tables, []
        steps = (ads for page in pages for ads in batched(page, step))
        try:
            for ads, following in pairwise(chain(steps, [[]])):
                pause()
                # A deleted ad that has no row gets none.
                if deleted := [ad.ad_id for ad in ads if ad.deleted]:
                    rowless = {*compress(deleted, tables.index.find(deleted) == 0)}
                    gone.append(hashes_of([*rowless]))
                    ads = [ad for ad in ads if ad.ad_id not in rowless]
                self._put(ads, following[0].change - 1 if following else head)
        finally:
            if gone:
                tables.add_long_gone(np.concatenate(gone))
        self.catalogue_version = head

    def _put(self, ads: list[Ad], version: int) -> None:
        if ads:
            parts = self.model.ad_parts(ads)
            states = [DELETED if ad.deleted else PAUSED if ad.paused else ACTIVE for ad in ads]
            self.ad_tables.reserve(len(ads))
            with self.ad_tables.lock:
                replaced = self.ad_tables.put([ad.ad_id for ad in ads], parts, states)
                self.corrections.restart(replaced)
                self.catalogue_version = version

    @property
    def is_bloated(self) -> bool:
        """Whether so many rows are deleted ads' that loading the model again is worth it."""
        live = len(self.ad_tables)
        return self.ad_tables.index.size - live > max(live / 2, _MIN_DEAD_ROWS)

    def rank(self, queries: Sequence[Query], metrics: ServiceMetrics) -> tuple[int, list[Ranking]]:
        """Returns the catalogue's version and the rankings. The queries must be all small or all large."""
        started = perf_counter()
        counts = [len(query.ad_ids) for query in queries]
        starts = [0, *accumulate(counts)]
        ad_ids = [*chain.from_iterable(query.ad_ids for query in queries)]
        with self.ad_tables.lock:
            version, rows = self.catalogue_version, self.ad_tables.index.find(ad_ids)
            states, factors = self.ad_tables.states(ad_ids, rows), self.corrections.factors(rows)
            request, candidates = self._encode(queries, rows, counts)
            encoded = perf_counter()
            pctr = sigmoid(self._logits(request, candidates, counts, starts))
        scored = perf_counter()
        rankings = rank_all(queries, starts, Scored(rows, states, pctr, factors), self.corrections.spreads)
        for query, ranking in zip(queries, rankings, strict=True):
            if positions := query.request.positions:
                rates = np.array([result.pctr for result in ranking.results])
                moved = self.model.positions.moved(rates[:, None], np.array(positions))
                for result, pctr_at in zip(ranking.results, moved.tolist(), strict=True):
                    result.pctr_at = pctr_at
        self._sampling.run(lambda: count_values(self.model.feature_map, queries[-1], metrics))
        metrics.stages("features").observe((encoded - started) / len(queries))
        metrics.stages("model").observe((scored - encoded) / len(queries))
        metrics.stages("ranking").observe((perf_counter() - scored) / len(queries))
        return version, rankings

    def time_of(self, query: Query) -> float:
        """When the query's ads are taken to be shown, from which their ages count."""
        return Time.parse(query.features.get(self._time_feature)) or time()

    def _encode(self, queries: Sequence[Query], rows: Array, counts: list[int]) -> tuple[Arrays, Arrays]:
        model, user, candidates = self.model, self._user_column, {"candidate_rows": rows}
        for name in self._times:
            for query in queries:
                if query.features.get(name) in (None, ""):
                    query.features = query.features | {name: time()}
        records = [query.features | {user: query.user_id} if user else query.features for query in queries]
        request = model.feature_map.encode("request", records, self._lookups)
        if model.feature_map.tensors["candidate"]:
            features = [c.features or _NO_FEATURES for query in queries for c in query.request.candidates]
            candidates |= model.feature_map.encode("candidate", features, self._lookups)
        if model.needs_times:
            candidates["impression_times"] = np.array([*map(self.time_of, queries)], np.int64).repeat(counts)
        if model.has_parts and len(rows):
            tables, request_rows = self.ad_tables.tables, np.arange(len(counts)).repeat(counts)
            recent, pairs = model.derived(request, request_rows, rows, tables["ad_tokens"].take(rows), tables)
            return request | recent, candidates | pairs
        return request, candidates

    def _logits(self, request: Arrays, candidates: Arrays, counts: list[int], starts: list[int]) -> Array:
        tables = self.ad_tables.tables
        if not starts[-1]:
            return np.zeros(0, np.float32)
        if counts[0] <= self.small_request:
            request_rows = {"request_rows": np.arange(len(counts)).repeat(counts)}
            return self.model.score_rows(tables | request | candidates | request_rows)
        logits = []
        for index in range(len(counts)):
            inputs = {name: array[index : index + 1] for name, array in request.items()}
            inputs |= {name: array[starts[index] : starts[index + 1]] for name, array in candidates.items()}
            logits.append(self.model.score_request(tables | inputs))
        return np.concatenate(logits)

"""The scoring engine, which knows nothing of HTTP.

The requests that arrive in one turn of the event loop are scored together, with no timer.
"""

import time
from asyncio import sleep
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic, perf_counter, process_time, thread_time
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
import structlog

from sightrank.api import ScoreRequest, ScoreResponse
from sightrank.errors import SightrankError, Unavailable
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.canary.counter import ArmCounter
from sightrank_service.feedback.profiles import Profiles
from sightrank_service.feedback.recorder import Recorder
from sightrank_service.feedback.recordings import Recording
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.pacing import Pacer
from sightrank_service.scoring.query import Query, parse
from sightrank_service.scoring.ranking import Ranking
from sightrank_service.scoring.router import ModelRouter
from sightrank_service.scoring.scorer import Scorer

T = TypeVar("T")

_BATCH_REQUESTS = 32
_BATCH_BYTES = 48 << 10
_CANDIDATE_BYTES = 32
_BURST_SECONDS = 0.1
_BURST_REFILL = 0.01
_OVERLOAD_SECONDS, _SATURATED = 1.0, 0.9

log = structlog.get_logger()


class Codec(NamedTuple, Generic[T]):
    """A protocol's two conversions. The engine runs them, so a request that is shed is never decoded."""

    decode: Callable[[Any], ScoreRequest]
    encode: Callable[[ScoreResponse], T]


class Preview(NamedTuple):
    """A request that has been scored and ranked, but neither recorded nor answered."""

    scorer: Scorer
    catalogue_version: int
    query: Query
    ranking: Ranking
    profile: Literal["unavailable"] | None


_AS_OBJECTS = Codec[ScoreResponse](lambda request: request, lambda response: response)


class _Job(msgspec.Struct):
    message: Any
    size_bytes: int
    codec: Codec[Any]
    is_preview: bool = False
    waiting: bool = True
    query: Query | None = None
    answer: Any = None
    error: SightrankError | None = None
    profile: Literal["unavailable"] | None = None


class Engine:
    def __init__(self, workspace: Workspace, feed: ChangeFeed, metrics: ServiceMetrics) -> None:
        self._feed, self._metrics, self.pacer = feed, metrics, Pacer()
        self.router = ModelRouter(workspace, feed, self.pacer)
        self.profiles, self.recorder = Profiles(workspace, feed, metrics), Recorder(workspace, metrics)
        self.arms = ArmCounter(workspace.deployments)
        self._budget_seconds = workspace.settings.shed_after_ms / 1000
        self._pending: list[_Job] = []
        self._credit_seconds, self._credited = _BURST_SECONDS, monotonic()
        self._behind, self._overloaded_until, self._sampled = False, 0.0, 0

    async def score(self, request: ScoreRequest) -> ScoreResponse:
        """Scores and ranks one request. A refusal raises a `SightrankError`."""
        return await self.submit(request, _CANDIDATE_BYTES * len(request.candidates), _AS_OBJECTS)

    async def preview(self, request: ScoreRequest) -> Preview:
        """Scores a request as `score` would, by the same model and with the same profile."""
        size_bytes = _CANDIDATE_BYTES * len(request.candidates)
        preview: Preview = await self._finish(_Job(request, size_bytes, _AS_OBJECTS, is_preview=True))
        return preview

    def submit(self, message: Any, size_bytes: int, codec: Codec[T]) -> Awaitable[T]:
        """Like `score`, for a message in some protocol's own form."""
        return self._finish(_Job(message, size_bytes, codec))

    async def _finish(self, job: _Job) -> Any:
        while True:
            self._pending.append(job)
            await sleep(0)  # lets the other requests that have arrived join this turn
            if job.waiting and self._behind:
                # Under load, wait once more. Requests read a moment later would otherwise wait two turns.
                await sleep(0)
            if job.waiting:
                self._run_turn()
            if job.error:
                raise job.error
            if job.answer is not None:
                return job.answer
            await self._add_profile(job)
            job.waiting = True

    def _run_turn(self) -> None:
        """A turn that passes its budget of CPU time uses up a credit for bursts, and then sheds the rest."""
        jobs, self._pending = self._pending, []
        self.pacer.last_request = perf_counter()
        self._behind = False
        if len(jobs) == 1:
            self._run_batch(jobs)
            return
        now, started, overrun = monotonic(), thread_time(), 0.0
        credit = min(self._credit_seconds + _BURST_REFILL * (now - self._credited), _BURST_SECONDS)
        for batch in _batches(jobs[::-1]):  # newest first, so that those shed are the most likely to be late
            if overrun > credit:
                for job in batch:
                    job.waiting, job.error = False, self._shed()
            else:
                self._run_batch(batch)
                overrun = thread_time() - started - self._budget_seconds
        self._credit_seconds, self._credited = max(credit - max(overrun, 0), 0), now
        self._behind = overrun > -self._budget_seconds / 2
        if self._behind:
            self._overloaded_until = monotonic() + _OVERLOAD_SECONDS

    def _shed(self) -> Unavailable:
        self._metrics.shed.inc()
        return Unavailable("this worker is overloaded; try again")

    def _run_batch(self, jobs: list[_Job]) -> None:
        """Leaves a job with neither an answer nor an error if it needs its user's profile first."""
        started, declarations = perf_counter(), self._feed.config.declarations
        groups: dict[tuple[Scorer, bool], list[tuple[_Job, Query]]] = {}
        for job in jobs:
            job.waiting, wants_profile = False, job.query is None and self.profiles.in_use
            try:
                query = job.query = job.query or parse(job.codec.decode(job.message), declarations)
                scorer = self.router.choose(query.user_id)
            except Exception as error:
                job.error = _explained(error)
                continue
            if wants_profile and query.user_id and not scorer.request_features <= query.features.keys():
                if (profile := self.profiles.remembered(query.user_id, scorer.model.card)) is None:
                    continue
                query.features = profile | query.features
            groups.setdefault((scorer, len(query.ad_ids) <= scorer.small_request), []).append((job, query))
        self._metrics.stages("parsing").observe((perf_counter() - started) / len(jobs))
        for (scorer, _), group in groups.items():
            self._score(scorer, group)

    def _score(self, scorer: Scorer, group: list[tuple[_Job, Query]]) -> None:
        """If a group fails, each of its requests is tried alone, so that one never fails the others."""
        try:
            version, rankings = scorer.rank([query for _, query in group], self._metrics)
            started = perf_counter()
            for (job, query), ranking in zip(group, rankings, strict=True):
                if job.is_preview:
                    job.answer = Preview(scorer, version, query, ranking, job.profile)
                else:
                    response = self._respond(job, query, ranking, scorer.model.id, version)
                    job.answer = job.codec.encode(response)
            self._metrics.stages("answering").observe((perf_counter() - started) / len(group))
        except Exception as error:
            if len(group) == 1:
                group[0][0].error = _explained(error)
            else:
                for member in group:
                    self._score(scorer, [member])

    def _respond(self, job: _Job, query: Query, ranking: Ranking, model: str, version: int) -> ScoreResponse:
        if (serving := self.router.serving).share:
            self.arms.count(serving.canary_since, bool(serving.canary and serving.canary.model.id == model))
        request_id = self.recorder.record(_recording(query, ranking, model, version))
        results = ranking.results
        self._metrics.candidates.observe(len(query.ad_ids))
        if ranking.unknown_ads:
            self._metrics.unknown_ads.inc(len(ranking.unknown_ads))
        if results:
            self._sampled += 1
            self._metrics.pctr(model).observe(results[self._sampled % len(results)].pctr)
        unknown, deleted, paused = ranking.unknown_ads, ranking.deleted_ads, ranking.paused_ads
        return ScoreResponse(request_id, model, unknown, deleted, results, job.profile, paused)

    async def _add_profile(self, job: _Job) -> None:
        """Goes on without the profile if a store is slow. If this worker is, it sheds the request."""
        assert job.query and job.query.user_id
        started, used, card = perf_counter(), process_time(), self.router.choose(job.query.user_id).model.card
        profile = await self.profiles.read(job.query.user_id, card)
        waited = perf_counter() - started
        if profile is not None:
            self._metrics.stages("profile").observe(waited)
            job.query.features = profile | job.query.features
            return
        if waited > self._budget_seconds and process_time() - used > _SATURATED * waited:
            self._overloaded_until = monotonic() + _OVERLOAD_SECONDS
        if monotonic() < self._overloaded_until and self._feed.database_answers():
            raise self._shed()
        self._metrics.profiles("unavailable").inc()
        job.profile = "unavailable"


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Splits a turn, so that a batch's data stays in the CPU's cache and the turn can stop between two."""
    start = size = 0
    for end, job in enumerate(jobs, start=1):
        size += job.size_bytes
        if size >= _BATCH_BYTES or end - start == _BATCH_REQUESTS or end == len(jobs):
            yield jobs[start:end]
            start, size = end, 0


def _recording(query: Query, ranking: Ranking, model: str, version: int) -> Recording[Any]:
    cpm_ranks, features = [], None
    if query.cpm_indices or query.has_candidate_features:
        ranked = [query.request.candidates[index] for index in ranking.order.tolist()]
        cpm_ranks = [rank for rank, candidate in enumerate(ranked) if candidate.bid_type == "cpm"]
        features = [candidate.features for candidate in ranked] if query.has_candidate_features else None
    served = ranking.ad_ids, ranking.model_pctr, ranking.bids, cpm_ranks, features, ranking.factors
    return Recording(time.time(), model, version, query.user_id, query.features, *served)


def _explained(error: Exception) -> SightrankError:
    if isinstance(error, SightrankError):
        return error
    log.error("a request could not be scored", exc_info=error)
    return SightrankError("internal error; the service's log has the details")

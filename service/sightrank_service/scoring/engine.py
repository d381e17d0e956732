"""`POST /v1/score`: the requests of one turn of the event loop are scored together, with no timer."""

from asyncio import sleep
from collections.abc import Iterator
from functools import partial
from time import monotonic, perf_counter, thread_time

import msgspec
import structlog

from sightrank.api import ScoreRequest, ScoreResponse
from sightrank.errors import SightrankError, Unavailable
from sightrank.features.feature_map import lenient
from sightrank_service.http.wire import Answer, decode, problem
from sightrank_service.scoring.query import Query, parse
from sightrank_service.scoring.scorer import SMALL_REQUEST, Ranking, Scorer
from sightrank_service.service import Service

_BATCH_REQUESTS = 32
_BATCH_BYTES = 48 << 10
_BURST_SECONDS = 0.1
_BURST_REFILL = 0.01

_SHED = problem(Unavailable("this worker is overloaded; try again"))
_decoder = msgspec.json.Decoder(ScoreRequest)
_encode = msgspec.json.Encoder().encode

log = structlog.get_logger()


class _Job(msgspec.Struct):
    body: bytes
    waiting: bool = True
    query: Query | None = None
    answer: Answer | None = None
    lacks_profile: bool = False


class Scoring:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._instruments = service.instruments
        self._budget_seconds = service.settings.shed_after_ms / 1000
        self._pending: list[_Job] = []
        self._credit_seconds, self._credited = _BURST_SECONDS, monotonic()
        self._behind = False
        self._sampled = 0

    async def answer(self, body: bytes) -> Answer:
        job = _Job(body)
        while True:
            self._pending.append(job)
            await sleep(0)  # lets the other requests that have arrived join in
            if job.waiting and self._behind:
                # Or those read a moment later would wait out this long turn, and then their own.
                await sleep(0)
            if job.waiting:
                self._run_turn()
            if job.answer:
                return job.answer
            await self._add_profile(job)
            job.waiting = True

    def _run_turn(self) -> None:
        """Past its budget of CPU time a turn draws on a credit for bursts, and then refuses the rest."""
        jobs, self._pending = self._pending, []
        self._service.pacer.last_request = perf_counter()
        self._behind = False
        if len(jobs) == 1:
            self._run_batch(jobs)
            return
        now, started, overrun = monotonic(), thread_time(), 0.0
        credit = min(self._credit_seconds + _BURST_REFILL * (now - self._credited), _BURST_SECONDS)
        for batch in _batches(jobs[::-1]):  # newest first: those that are refused have waited longest
            if overrun > credit:
                self._instruments.shed.add(len(batch))
                for job in batch:
                    job.waiting, job.answer = False, _SHED
            else:
                self._run_batch(batch)
                overrun = thread_time() - started - self._budget_seconds
        self._credit_seconds, self._credited = max(credit - max(overrun, 0), 0), now
        self._behind = overrun > -self._budget_seconds / 2

    def _run_batch(self, jobs: list[_Job]) -> None:
        service, started = self._service, perf_counter()
        declarations, profiles_in_use = service.feed.config.declarations, service.profiles.in_use
        groups: dict[tuple[Scorer, bool], list[tuple[_Job, Query]]] = {}
        for job in jobs:
            job.waiting, is_new = False, job.query is None
            try:
                query = job.query = job.query or parse(decode(_decoder, job.body), declarations)
                scorer = service.router.choose(query.user_id)
            except Exception as error:
                job.answer = _failure(error)
                continue
            if (
                is_new
                and profiles_in_use
                and query.user_id
                and not scorer.request_features <= query.features.keys()
            ):
                continue
            groups.setdefault((scorer, len(query.ad_ids) <= SMALL_REQUEST), []).append((job, query))
        self._time_stage("parsing", (perf_counter() - started) / len(jobs))
        for (scorer, _), group in groups.items():
            self._score(scorer, group)

    def _score(self, scorer: Scorer, group: list[tuple[_Job, Query]]) -> None:
        """If a group fails, each of its requests is tried alone, so that one never fails its neighbours."""
        try:
            change, rankings = scorer.rank([query for _, query in group], self._time_stage)
            started = perf_counter()
            for (job, query), ranking in zip(group, rankings, strict=True):
                job.answer = self._respond(job, query, ranking, scorer.model.id, change)
            self._time_stage("answering", (perf_counter() - started) / len(group))
        except Exception as error:
            if len(group) == 1:
                group[0][0].answer = _failure(error)
            else:
                for member in group:
                    self._score(scorer, [member])

    def _respond(self, job: _Job, query: Query, ranking: Ranking, model: str, change: int) -> Answer:
        request_id, results = self._service.recorder.record(query, ranking, model, change), ranking.results
        instruments = self._instruments
        instruments.candidates.add(len(query.ad_ids))
        if ranking.unknown_ads:
            instruments.unknown_ads.add(len(ranking.unknown_ads))
        if results:
            self._sampled += 1
            instruments.pctr.add(results[self._sampled % len(results)].pctr, model)
        response = ScoreResponse(request_id, model, ranking.unknown_ads, ranking.deleted_ads, results)
        if job.lacks_profile:
            response.profile = "unavailable"
        return Answer(200, _encode(response))

    def _time_stage(self, stage: str, seconds: float) -> None:
        self._instruments.stages.add(seconds, stage)

    async def _add_profile(self, job: _Job) -> None:
        assert job.query and job.query.user_id
        service, started = self._service, perf_counter()
        read = partial(service.profiles.read, job.query.user_id)
        try:
            profile = await service.profile_reads.run(read, service.settings.profile_deadline_ms / 1000)
        except Unavailable:
            job.lacks_profile = True
            self._instruments.profiles.add(1, "unavailable")
            return
        self._instruments.profiles.add(1, "absent" if profile is None else "found")
        self._time_stage("profile", perf_counter() - started)
        # It may have been stored when a feature had another type, which is not this caller's fault.
        declared = service.router.choose(job.query.user_id).model.card.spec.features
        stored = {n: lenient(declared[n].type, v) if n in declared else v for n, v in (profile or {}).items()}
        job.query.features = stored | job.query.features


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Bounded, so that a batch's data stays in the CPU's cache and a turn can stop between two."""
    start = size = 0
    for end, job in enumerate(jobs, start=1):
        size += len(job.body)
        if size >= _BATCH_BYTES or end - start == _BATCH_REQUESTS or end == len(jobs):
            yield jobs[start:end]
            start, size = end, 0


def _failure(error: Exception) -> Answer:
    if isinstance(error, SightrankError):
        return problem(error)
    log.error("a request could not be scored", exc_info=error)
    return problem(SightrankError("internal error; the service's log has the details"))

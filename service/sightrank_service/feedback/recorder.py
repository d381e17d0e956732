"""Gives each scored request its ID, and stores what was served from a background thread."""

import time
from collections import deque
from threading import Event, Lock, RLock

import structlog

from sightrank.errors import SightrankError
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.recording_budget import RecordingBudget
from sightrank_service.feedback.recordings import Recording, encode_recording, new_segment, pack, segment_key
from sightrank_service.runtime.metrics import Counter
from sightrank_service.scoring.query import Query
from sightrank_service.scoring.scorer import Ranking

_FLUSH_SECONDS = 0.5
_SEGMENT_BYTES = 1 << 20
_MAX_WAITING_SEGMENTS = 96

log = structlog.get_logger()


class Recorder:
    def __init__(self, workspace: Workspace, lost: Counter) -> None:
        self._files = workspace.files
        self._enabled = workspace.settings.record
        self._budget = RecordingBudget(workspace)
        self._lost = lost
        self._open_lock, self._write_lock = Lock(), RLock()
        self._segment, self._records, self._bytes = "", list[bytes](), 0
        self._waiting: deque[tuple[str, list[bytes]]] = deque()
        self._segment_closed = Event()
        self._failing = False

    def record(self, query: Query, ranking: Ranking, model: str, change: int) -> str:
        record = encode_recording(_recording(query, ranking, model, change)) if self._enabled else b""
        with self._open_lock:
            if not self._records:
                self._segment = new_segment()
            request_id = f"{self._segment}-{len(self._records)}"
            self._records.append(record)
            self._bytes += len(record)
            if self._bytes > _SEGMENT_BYTES:
                self._close_segment()
                self._segment_closed.set()
        return request_id

    def _close_segment(self) -> None:
        if self._records and self._enabled:
            if len(self._waiting) < _MAX_WAITING_SEGMENTS:
                self._waiting.append((self._segment, self._records))
            else:
                self._lost.add(len(self._records))
        self._records, self._bytes = [], 0

    def run(self, stop: Event) -> None:
        """A full segment is written at once: several together would keep the CPU from requests for long."""
        while not stop.is_set():
            self._segment_closed.wait(_FLUSH_SECONDS)
            self.flush()
            self._segment_closed.clear()
            try:
                self._budget.enforce_if_due()
            except SightrankError as error:
                log.warning("old recorded requests could not be removed", reason=str(error))
        self.flush()

    def flush_unless_stuck(self) -> None:
        """For a request's sake: a hung file store must not hold up every thread that asks."""
        if not self._failing and self._write_lock.acquire(timeout=_FLUSH_SECONDS):
            try:
                self.flush()
            finally:
                self._write_lock.release()

    def flush(self) -> None:
        """Segments that cannot be written wait, up to a bound, for the store to come back."""
        with self._write_lock:
            with self._open_lock:
                if not self._failing:
                    self._close_segment()
            while self._waiting:
                segment, records = self._waiting[0]
                try:
                    self._files.write(segment_key(segment), content := pack(records))
                except SightrankError as error:
                    if not self._failing:
                        log.error("requests are not being recorded", reason=str(error))
                    self._failing = True
                    return
                self._waiting.popleft()
                self._budget.written += len(content)
                self._failing = False


def _recording(query: Query, ranking: Ranking, model: str, change: int) -> Recording:
    cpm_ranks, features = [], None
    if query.cpm_places or query.has_candidate_features:
        ranked = [query.request.candidates[place] for place in ranking.order.tolist()]
        cpm_ranks = [rank for rank, candidate in enumerate(ranked) if candidate.bid_type == "cpm"]
        features = [candidate.features for candidate in ranked] if query.has_candidate_features else None
    pctr, bids = ranking.pctr.tobytes(), ranking.bids.tobytes()
    return Recording(
        time.time(),
        model,
        change,
        query.user_id,
        query.features,
        ranking.ad_ids,
        pctr,
        bids,
        cpm_ranks,
        features,
    )

"""Gives each scored request its ID, and stores what was served from a background thread."""

from collections import deque
from threading import Event, Lock
from typing import Any

import structlog

from sightrank.errors import SightrankError
from sightrank.storage.workspace import Workspace
from sightrank_service.feedback.recording_budget import RecordingBudget
from sightrank_service.feedback.recordings import Recording, encode_recording, pack, segment_key
from sightrank_service.feedback.request_ids import new_segment
from sightrank_service.runtime.metrics import ServiceMetrics

_FLUSH_SECONDS = 0.5
_SEGMENT_BYTES = 1 << 20
_MAX_WAITING_SEGMENTS = 96

log = structlog.get_logger()


class Recorder:
    def __init__(self, workspace: Workspace, metrics: ServiceMetrics) -> None:
        self._files = workspace.files
        self._enabled = workspace.settings.record
        self._budget = RecordingBudget(workspace)
        self._lost = metrics.unrecorded
        self._open_lock = Lock()
        self._segment, self._records, self._bytes = "", list[bytes](), 0
        self._waiting: deque[tuple[str, list[bytes]]] = deque()
        self._segment_closed = Event()
        self._failing = False

    def record(self, recording: Recording[Any]) -> str:
        """Returns the request's ID."""
        record = encode_recording(recording) if self._enabled else b""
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
                self._lost.inc(len(self._records))
        self._records, self._bytes = [], 0

    def run(self, stop: Event) -> None:
        """Writes each segment as soon as it is full, since writing several together would delay requests."""
        while not stop.is_set():
            self._segment_closed.wait(_FLUSH_SECONDS)
            self.flush()
            self._segment_closed.clear()
            try:
                self._budget.enforce_if_due()
            except SightrankError as error:
                log.warning("old recorded requests could not be removed", reason=str(error))
        self.flush()

    def flush(self) -> None:
        """Writes the waiting segments. Those that fail wait, up to a limit, for the store to come back."""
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

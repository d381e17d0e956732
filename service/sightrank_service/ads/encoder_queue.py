"""One encoder, shared by many request threads."""

import queue
import threading
from concurrent.futures import Future
from typing import NamedTuple

from sightrank.arrays import Array
from sightrank.encoders.runtime import Encoder
from sightrank.errors import Unavailable
from sightrank.storage.encodings import Encoding
from sightrank_service.runtime.pacing import defer_to_scoring


class _Job(NamedTuple):
    prepared: Array
    result: Future[Encoding]


class EncoderQueue:
    """Callers prepare their own content. One thread encodes whatever is waiting, and never waits for more."""

    def __init__(self, encoder: Encoder, capacity: int = 256, timeout_seconds: float = 30) -> None:
        self.encoder = encoder
        self._capacity = capacity
        self._timeout_seconds = timeout_seconds
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._admission = threading.Lock()
        self._closed = False
        self._worker = threading.Thread(target=self._work, name="encoder", daemon=True)
        self._worker.start()

    @property
    def depth(self) -> int:
        return 0 if self._closed else self._jobs.qsize()

    def encode(self, content: bytes | str) -> Encoding:
        job = _Job(self.encoder.prepare(content), Future())
        with self._admission:
            if self._closed:
                raise Unavailable("the encoder has stopped; try again")
            if self.depth >= self._capacity:
                raise Unavailable("the encoder's queue is full; try again")
            self._jobs.put(job)
        try:
            return job.result.result(self._timeout_seconds)
        except TimeoutError:
            job.result.cancel()
            raise Unavailable("the encoder did not answer in time; try again") from None

    def close(self) -> None:
        """Finishes what was accepted, and refuses the rest."""
        with self._admission:
            self._closed = True
            self._jobs.put(None)
        self._worker.join(self._timeout_seconds)

    def _work(self) -> None:
        defer_to_scoring()
        while True:
            jobs = [self._jobs.get()]
            while len(jobs) < self.encoder.batch_size and not self._jobs.empty():
                jobs.append(self._jobs.get())
            if wanted := [job for job in jobs if job and job.result.set_running_or_notify_cancel()]:
                self._run(wanted)
            if jobs[-1] is None:
                return

    def _run(self, jobs: list[_Job]) -> None:
        try:
            encodings = self.encoder.encode([job.prepared for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].result.set_exception(error)
            else:
                for job in jobs:
                    self._run([job])
        else:
            for job, encoding in zip(jobs, encodings, strict=True):
                job.result.set_result(encoding)

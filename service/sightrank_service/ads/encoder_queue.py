"""One encoder, shared by many request threads."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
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
        self.encoder, self._capacity, self._timeout_seconds = encoder, capacity, timeout_seconds
        self._jobs: deque[_Job] = deque()
        self._admission, self._closed = Lock(), False
        self._thread = ThreadPoolExecutor(1, "encoder", initializer=defer_to_scoring)

    @property
    def depth(self) -> int:
        return len(self._jobs)

    def encode(self, content: bytes | str) -> Encoding:
        job = _Job(self.encoder.prepare(content), Future())
        with self._admission:
            if self._closed or self.depth >= self._capacity:
                raise Unavailable(f"the encoder {'has stopped' if self._closed else 'is full'}; try again")
            self._jobs.append(job)
            self._thread.submit(self._encode_waiting)
        try:
            return job.result.result(self._timeout_seconds)
        except TimeoutError:
            job.result.cancel()
            raise Unavailable("the encoder did not answer in time; try again") from None

    def close(self) -> None:
        """Refuses new work. What was accepted is still finished."""
        with self._admission:
            self._closed = True
        self._thread.shutdown(wait=False)

    def _encode_waiting(self) -> None:
        jobs = [self._jobs.popleft() for _ in range(min(self.depth, self.encoder.batch_size))]
        if wanted := [job for job in jobs if job.result.set_running_or_notify_cancel()]:
            self._run(wanted)

    def _run(self, jobs: list[_Job]) -> None:
        """If a batch fails, each of its jobs is tried alone, so that one never fails the others."""
        try:
            for job, encoding in zip(jobs, self.encoder.encode([j.prepared for j in jobs]), strict=True):
                job.result.set_result(encoding)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].result.set_exception(error)
            else:
                for job in jobs:
                    self._run([job])

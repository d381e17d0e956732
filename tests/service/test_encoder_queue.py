import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sightrank.errors import Unavailable
from sightrank.storage.encodings import Encoding
from sightrank_service.ads.encoder_queue import EncoderQueue


class GatedEncoder:
    """Holds its first batch until the gate opens, so that later items pile up."""

    batch_size = 3

    def __init__(self):
        self.gate = threading.Event()
        self.batches = []

    def prepare(self, content):
        return int(content)

    def encode(self, prepared):
        self.batches.append(prepared)
        assert self.gate.wait(10)
        if 13 in prepared:
            raise RuntimeError("unlucky")
        return [Encoding((number,), b"") for number in prepared]


def pile_up(queue, pool, contents):
    futures = []
    for content in contents:
        futures.append(pool.submit(queue.encode, content))
        deadline = time.monotonic() + 10
        while not queue.encoder.batches or queue.depth < len(futures) - 1:
            assert time.monotonic() < deadline
            time.sleep(0.001)
    return futures


@pytest.fixture
def queue():
    queue = EncoderQueue(GatedEncoder(), capacity=4)
    yield queue
    queue.encoder.gate.set()
    queue.close()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_whatever_is_waiting_is_encoded_together(queue, pool):
    futures = pile_up(queue, pool, "01234")
    queue.encoder.gate.set()
    assert [future.result().ids for future in futures] == [(0,), (1,), (2,), (3,), (4,)]
    assert queue.encoder.batches == [[0], [1, 2, 3], [4]]


def test_one_bad_item_does_not_fail_its_neighbours(queue, pool):
    _, before, bad, after = pile_up(queue, pool, ["0", "1", "13", "2"])
    queue.encoder.gate.set()
    assert (before.result().ids, after.result().ids, str(bad.exception())) == ((1,), (2,), "unlucky")


def test_a_full_queue_refuses_at_once(queue, pool):
    pile_up(queue, pool, "01234")
    with pytest.raises(Unavailable, match="full"):
        queue.encode("5")
    queue.encoder.gate.set()


def test_closing_finishes_what_was_accepted_and_refuses_the_rest(queue, pool):
    futures = pile_up(queue, pool, "012")
    queue.encoder.gate.set()
    queue.close()
    assert [future.result().ids for future in futures] == [(0,), (1,), (2,)]
    with pytest.raises(Unavailable, match="stopped"):
        queue.encode("3")


def test_a_stuck_encoder_times_out_and_abandoned_work_is_skipped():
    queue = EncoderQueue(GatedEncoder(), timeout_seconds=1)
    for content in "01":
        with pytest.raises(Unavailable, match="in time"):
            queue.encode(content)
    queue.encoder.gate.set()
    assert queue.encode("2").ids == (2,)
    queue.close()
    assert queue.encoder.batches == [[0], [2]]

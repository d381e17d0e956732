import numpy as np
import pytest

from sightrank.encoders.bulk import encode_all
from sightrank.encoders.runtime import padded
from sightrank.errors import Unavailable
from sightrank.parallel import prefetch


def test_work_stays_a_bounded_way_ahead_and_in_order():
    numbers = iter(range(100))
    results = prefetch(lambda number: -number, numbers, depth=4)
    assert [next(results), next(results)] == [0, -1]
    assert next(numbers) == 6


@pytest.mark.parametrize(("sizes", "rows"), [((1, 4, 16), 4), ((3,), 3), ((), 3)])
def test_a_batch_is_padded_to_the_smallest_size_that_holds_it(sizes, rows):
    assert padded([np.zeros(2)] * 3, sizes).shape == (rows, 2)


def test_an_outage_stops_the_work_and_keeps_what_was_finished():
    def outage():
        raise Unavailable("the file store is unreachable")

    stored = {}
    contents = {str(number): lambda: 1 for number in range(200)} | {"last": outage}
    with pytest.raises(Unavailable):
        encode_all("", contents, np.array, list, stored.update)
    assert len(stored) > 100

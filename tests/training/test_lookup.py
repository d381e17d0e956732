import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sightrank_training.ctr.batches import Renumbering
from sightrank_training.ctr.models.lookup import lookup, pooled


@pytest.mark.parametrize("length", [1, 2, 7])
def test_bag_pooling_and_its_gradients_match_plain_indexing(length):
    generator = torch.Generator().manual_seed(length)
    table = torch.randn(30, 5, dtype=torch.double, generator=generator, requires_grad=True)
    # Rows repeat within a bag and between bags, and the first and last rows of the table are never used.
    rows = torch.randint(1, 12, (9, 3, length), dtype=torch.int32, generator=generator)
    pairs = [(pooled(rows, table), table[rows].sum(2)), (lookup(rows[:, :, 0], table), table[rows[:, :, 0]])]
    for fast, plain in pairs:
        torch.testing.assert_close(fast, plain)
        torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), table) for each in (fast, plain)))
    with torch.no_grad():
        torch.testing.assert_close(pooled(rows, table), pairs[0][1])


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=30), min_size=1, max_size=4))
def test_renumbering_gives_each_distinct_number_one_index_and_keeps_the_fixed_ones(batches):
    renumber = Renumbering(size=41, fixed=3)
    for numbers in map(np.array, batches):
        distinct, indices = renumber({"all": numbers, "again": numbers[::2, None]})
        assert distinct[:3].tolist() == [0, 1, 2] and sorted(distinct) == sorted({0, 1, 2, *numbers})
        assert distinct[indices["all"]].tolist() == numbers.tolist()
        assert distinct[indices["again"]].tolist() == numbers[::2, None].tolist()

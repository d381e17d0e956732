from hypothesis import given
from hypothesis import strategies as st

from sightrank_service.scoring.index import AdIndex


@given(st.lists(st.lists(st.text("abc", max_size=4), unique=True, max_size=30), max_size=6))
def test_the_index_behaves_as_a_dict_through_collisions_and_growth(batches):
    index, expected = AdIndex(1), {}
    for batch in batches:
        index = index.resized(index.size + len(batch))
        rows = [expected.setdefault(ad_id, len(expected) + 1) for ad_id in batch]
        assert index.add(batch).tolist() == rows
        assert index.find([*expected, "absent"]).tolist() == [*expected.values(), 0]


def test_a_large_index_finds_every_ad_and_no_other():
    index, ad_ids = AdIndex(100_001), [f"ad{number}" for number in range(100_000)]
    index.add(ad_ids)
    assert index.find(ad_ids).tolist() == list(range(1, 100_001))
    assert not index.find([f"other{number}" for number in range(100_000)]).any()

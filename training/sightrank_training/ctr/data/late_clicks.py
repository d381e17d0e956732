"""Finds the end of a log whose clicks have not arrived yet. Training on it would lower every pCTR."""

from sightrank.clock import DAY
from sightrank.progress import note
from sightrank_training.ctr.data.selection import Selection, period_starts

SHIFT_DAYS = 3
"""A change of the click rate that holds for this long is real."""
LEAST_REAL_RATIO = 0.1
"""A click rate that falls below this share of the usual one is never taken for a real change."""

_PERIODS = 1_000
_MAX_SHARE = 0.5
_EMPTY, _INCOMPLETE = 0.25, 0.8
_MIN_MISSING_CLICKS = 10


def without_late_clicks(rows: Selection, however_many: bool = True) -> Selection:
    """Cuts an end that has under a quarter of its clicks, back to where the clicks begin to thin out.

    Without `however_many`, an end of over half the rows stays, for the gate to refuse.
    """
    if not (rows.dataset.spec.data.time and rows.summary.rows):
        return rows
    starts = period_starts(rows.summary.sample["time"], _PERIODS)
    # Each entry sums a possible end: the rows from its start onwards.
    count, shown, clicks = rows.tally(starts)[:, ::-1].cumsum(1)[:, ::-1]
    if (first := int((count > _MAX_SHARE * count[0]).sum())) == len(starts):
        return rows
    expected = shown * (clicks[0] - clicks[first]) / (shown[0] - shown[first])
    is_empty = (clicks < _EMPTY * expected) & (expected - clicks > _MIN_MISSING_CLICKS)
    if not is_empty[first:].any():
        return rows
    cut = first + int((_INCOMPLETE * expected - clicks)[first:].argmax())
    if cut == first and not however_many:
        return rows
    # Missing clicks thin out towards the end, whereas a real change stays level.
    half = (cut + len(starts)) // 2
    has_held = rows.summary.last_time - starts[cut] > (SHIFT_DAYS - 1) * DAY
    if has_held and clicks[half] / expected[half] >= max(LEAST_REAL_RATIO, 0.7 * clicks[cut] / expected[cut]):
        return rows
    note(
        f"Left out the newest {count[cut]:,.0f} rows: they have {clicks[cut] / expected[cut]:.0%} "
        "of the usual clicks, so theirs may not have arrived yet"
    )
    earlier = rows.where(lambda block: block["time"] < starts[cut])
    return without_late_clicks(earlier) if cut == first else earlier

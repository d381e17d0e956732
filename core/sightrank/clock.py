"""Lengths of time, in seconds, and moments as callers write them."""

from datetime import UTC, datetime

HOUR = 3_600
DAY = 24 * HOUR

_LATEST_SECONDS = 1e11


def epoch_seconds(moment: float | str) -> float:
    """Reads ISO 8601, in UTC unless it has a zone, or an epoch time in any unit down to nanoseconds."""
    if isinstance(moment, str):
        parsed = datetime.fromisoformat(moment)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    for unit in (1, 1e3, 1e6, 1e9):
        if abs(moment) < _LATEST_SECONDS * unit:
            return moment / unit
    raise ValueError("the time is out of range")

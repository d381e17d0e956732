"""Request IDs, which say when a request was scored and where its record is.

An ID is `YYYYMMDDHHMMSS` in UTC, a random tag, a dash and a number. All before the dash names a segment:
a short file of records. The number is the request's place in it, so any host can find it without an index.
"""

import re
import secrets
import time
from datetime import UTC, datetime
from functools import lru_cache

HOUR_DIGITS = 10

_TIME_DIGITS = 14
_REQUEST_ID = re.compile(r"(20[0-9]{12}[0-9a-f]{12})-(0|[1-9][0-9]{0,5})")


def stamp(moment: float) -> str:
    """How the IDs of that second begin."""
    return time.strftime("%Y%m%d%H%M%S", time.gmtime(max(moment, 0)))


def hour_at(moment: float) -> str:
    return stamp(moment)[:HOUR_DIGITS]


def new_segment() -> str:
    return stamp(time.time()) + secrets.token_hex(6)


@lru_cache(maxsize=1 << 14)
def start_of(name: str) -> float | None:
    """When an hour or a segment began, or None if the name holds no time."""
    digits = name[:_TIME_DIGITS].ljust(_TIME_DIGITS, "0")
    try:
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def request_time(request_id: str) -> float | None:
    """When a request was scored, to within a second or two, or None if no scorer gave this ID."""
    return start_of(match[1]) if (match := _REQUEST_ID.fullmatch(request_id)) else None

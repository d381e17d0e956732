"""Waits out a store's outage, where failing would throw away long work."""

import time
from collections.abc import Callable
from typing import TypeVar

from sightrank.errors import Unavailable
from sightrank.progress import note

T = TypeVar("T")

_PAUSES_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60)


def patiently(step: Callable[[], T]) -> T:
    """Tries for three minutes. The step must be safe to repeat."""
    for pause in _PAUSES_SECONDS:
        try:
            return step()
        except Unavailable as error:
            note(f"Trying again in {pause} s: {error}")
            time.sleep(pause)
    return step()

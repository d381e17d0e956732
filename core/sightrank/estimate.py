"""A figure with its interval."""

import msgspec


class Estimate(msgspec.Struct, frozen=True):
    """`low` and `high` are null while there is too little data for an interval."""

    value: float
    low: float | None = None
    high: float | None = None

    def excludes(self, value: float) -> bool:
        return self.low is not None and self.high is not None and not self.low <= value <= self.high

    def written(self, style: str) -> str:
        """Such as `+2.0% (+1.1% to +2.9%)`, for the format specification `+.1%`."""
        interval = "" if self.low is None else f" ({self.low:{style}} to {self.high:{style}})"
        return f"{self.value:{style}}{interval}"

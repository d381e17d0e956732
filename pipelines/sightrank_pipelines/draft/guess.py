"""What a draft says of one column."""

from typing import NamedTuple

from sightrank.features.types import Side


class Guess(NamedTuple):
    """A column has a `role` (a key of `[data]`), or is a feature with a side and a type, or is left out."""

    column: str
    reason: str
    sure: bool = True
    role: str | None = None
    side: Side | None = None
    type: str | None = None

    @property
    def use(self) -> str:
        return f"data.{self.role}" if self.role else f"{self.side} {self.type}" if self.type else "left out"

    @property
    def remark(self) -> str:
        """The reason as one printable line, since it may quote any cell."""
        reason = "".join(character if character.isprintable() else " " for character in self.reason)
        return reason if self.sure else f"CHECK: {reason}"

"""Rows of the embedding table that belong to no token.

A linear map is a sum of rows weighted by its input, so the models keep those maps in the table too, and
one prior and one optimiser serve everything. Blocks come first in the table, at fixed places.
"""

from typing import NamedTuple

from torch import Tensor


class Block(NamedTuple):
    """A `behavioural` block learns from who clicked what, as IDs do, and takes their weaker prior.

    A `capped` block's scale is not learnt: it would grow to memorise ads, whose rows are not independent.
    """

    start: int
    size: int
    behavioural: bool
    capped: bool

    def of(self, table: Tensor) -> Tensor:
        return table[self.start : self.start + self.size]


class Blocks(dict[str, Block]):
    @property
    def end(self) -> int:
        """Row 0 is padding."""
        return 1 + sum(block.size for block in self.values())

    def add(self, name: str, size: int, behavioural: bool = False, capped: bool = False) -> Block:
        self[name] = Block(self.end, size, behavioural, capped)
        return self[name]

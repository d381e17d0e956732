"""Rows of the embedding table that belong to no token.

A linear map is a sum of rows weighted by its input, so the models keep those maps in the table too, and
one prior and one optimiser serve everything. Blocks come first in the table, at fixed places.
"""

from typing import Any, NamedTuple

from torch import Tensor

PRIOR_SCALE = 0.15


class Block(NamedTuple):
    """A run of rows, with its prior's initial `scale`.

    A `behavioural` block learns from who clicked what, as IDs do, and has their weaker prior. A `capped`
    block's scale is not learnt, because it would grow until the block memorised ads.
    """

    start: int
    size: int
    scale: float = PRIOR_SCALE
    behavioural: bool = False
    capped: bool = False

    def of(self, table: Tensor) -> Tensor:
        return table[self.start : self.start + self.size]


class Blocks(dict[str, Block]):
    @property
    def end(self) -> int:
        """The first row after the blocks. Row 0, before them, is padding."""
        return 1 + sum(block.size for block in self.values())

    def add(self, name: str, size: int, **prior: Any) -> Block:
        self[name] = Block(self.end, size, **prior)
        return self[name]

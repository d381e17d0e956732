"""Reads rows of a table, in the form that is quickest for training and in the one that exports."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def lookup(rows: Tensor, table: Tensor) -> Tensor:
    """`[B, F]` rows to `[B, F, W]`."""
    return pooled(rows[:, :, None], table) if _is_training(table) else nn.functional.embedding(rows, table)


def pooled(rows: Tensor, table: Tensor) -> Tensor:
    """Sums `[B, F, L]` rows to `[B, F, W]`. EmbeddingBag is quicker, but exports as a loop."""
    if not _is_training(table):
        return nn.functional.embedding(rows, table).sum(2)
    sums: Tensor = _Bags.apply(rows.flatten(0, 1), table)  # type: ignore[no-untyped-call]
    return sums.view(*rows.shape[:2], -1)


def _is_training(table: Tensor) -> bool:
    return table.requires_grad and torch.is_grad_enabled()


def _order(rows: Tensor, size: int) -> Tensor:
    """A stable argsort. NumPy sorts 16-bit numbers by radix, ten times as fast as torch does on a CPU."""
    if rows.is_cpu and size <= 2**16:
        return torch.from_numpy(rows.numpy().astype(np.uint16).argsort(kind="stable"))
    return rows.argsort(stable=True)


class _Bags(torch.autograd.Function):
    """Sum pooling. A row's gradient is the sum over the bags that used it, so it is a bag too, and fast."""

    @staticmethod
    def forward(context: Any, rows: Tensor, table: Tensor) -> Tensor:
        context.rows, context.size = rows, len(table)
        if rows.shape[1] == 1:
            return table.index_select(0, rows[:, 0])
        return nn.functional.embedding_bag(rows, table.detach(), mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        rows = context.rows.flatten()
        bags = _order(rows, context.size) // context.rows.shape[1]
        counts = rows.bincount(minlength=context.size)
        offsets = counts.cumsum(0) - counts
        return None, nn.functional.embedding_bag(bags, gradient.contiguous(), offsets, mode="sum")

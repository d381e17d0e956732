"""Training under torchrun. Every function here also works, and costs nothing, in a lone process."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sightrank.errors import Conflict, SightrankError
from sightrank.settings import Settings

T = TypeVar("T")

# The other ranks wait in a broadcast while the first encodes a whole catalogue.
_TIMEOUT = timedelta(hours=24)

_alone = ContextVar("alone", default=False)


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    """Inside `from_first` this is 1, so that code run there never waits for the other ranks."""
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the processes that torchrun started, if it started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def training_device(settings: Settings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        return device
    if settings.device == "cuda":
        raise Conflict('SIGHTRANK_DEVICE is "cuda", but PyTorch finds no GPU; check it, or use "auto"')
    return torch.device("cpu")


def from_first(function: Callable[[], T]) -> T:
    """Runs a function on rank 0 only. Every rank gets its (picklable) result, or its SightrankError."""
    if world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        token = _alone.set(True)
        try:
            outcome[0] = function()
        except SightrankError as error:
            outcome[1] = error
        finally:
            _alone.reset(token)
    dist.broadcast_object_list(outcome, src=0, device=torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    result: T = outcome[0]
    return result


def average_gradients(tensors: Iterable[Tensor]) -> None:
    """Averages over the ranks, which must all have gradients for the same tensors."""
    if world_size() > 1 and (gradients := [each.grad for each in tensors if each.grad is not None]):
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / world_size()
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, equally many from each, in rank order. Gradients flow back to each rank."""
    gathered: Tensor = rows if world_size() == 1 else _Gather.apply(rows)  # type: ignore[no-untyped-call]
    return gathered


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(world_size())[rank()]

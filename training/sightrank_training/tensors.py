"""Named tensors, which is how every module here takes its inputs."""

import torch
from torch import Tensor

from sightrank.arrays import Arrays

Tensors = dict[str, Tensor]


def tensors(arrays: Arrays, device: torch.device | None = None) -> Tensors:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}

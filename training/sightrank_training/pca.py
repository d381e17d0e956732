"""Principal components, for the codebook's projections and for a CTR model's pictures and sentences."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

_OVERSAMPLING = 64


class Pca(nn.Module):
    """Maps `[B, F]` to its leading components, scaled to a total variance of 1.

    They are not whitened, because the minor components are mostly noise. A row of zeros is a missing
    vector: `fit` skips it, and it is mapped to the average.
    """

    mean: Tensor
    basis: Tensor

    def __init__(self, inputs: int, components: int, min_variance: float = 0.0) -> None:
        super().__init__()
        self.width, self._min_variance = min(inputs, components), min_variance
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("basis", torch.zeros(inputs, self.width))

    def fit(self, vectors: Tensor, stages: Sequence[int] = ()) -> Self:
        """`stages` are the widths of runs of columns, each of which is given the same variance first."""
        if len(present := vectors[vectors.abs().sum(1) > 0]):
            self.mean = present.double().mean(0).float()
            centred = present - self.mean
            parts = centred.split([*stages] or len(self.mean), dim=1)
            gains = torch.cat([unit_gain(part).expand(part.shape[1]) for part in parts])
            axes = torch.svd_lowrank(centred * gains, min(self.width + _OVERSAMPLING, *centred.shape))[2]
            basis = gains[:, None] * axes[:, : min(self.width, len(present) - 1)]
            basis = nn.functional.pad(basis / gains.max().clamp(min=1e-30), (0, self.width - basis.shape[1]))
            self.basis = basis * unit_gain(centred @ basis, self._min_variance)
        return self

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) @ self.basis * (vectors.abs().sum(1, keepdim=True) > 0)


def unit_gain(centred: Tensor, min_variance: float = 0.0) -> Tensor:
    """The factor that gives rows a total variance of 1, or 0 if they never vary."""
    variance = centred.square().sum(1).sum() / max(len(centred), 1)
    return torch.where(variance > 1e-12, variance.clamp(min=min_variance).rsqrt(), 0.0)

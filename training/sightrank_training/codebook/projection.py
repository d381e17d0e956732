"""The linear maps from the backbones' features to the space that is quantized."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_COMPONENTS, _TEXT_COMPONENTS = 512, 64
_RIDGE = 20
# How much a picture's own looks count, beside what it foretells of its description.
_LOOKS = 0.7
# An offset lets a unit vector keep the projection's length, which tells a plain picture from a telling one.
_PICTURE_OFFSET, _TEXT_OFFSET = 1.0, 1e-3


class Components(NamedTuple):
    """Leading principal components, of total variance 1. Not whitened: minor ones are mostly noise."""

    mean: Tensor
    basis: Tensor

    @classmethod
    def fit(cls, sample: Tensor, most: int, stages: Sequence[int] = ()) -> "Components":
        """Each of the `stages`, which are runs of columns, gets an equal say."""
        mean = sample.double().mean(0).float()
        centred = sample - mean
        gains = torch.cat(
            [_gain(part).expand(part.shape[1]) for part in centred.split([*stages] or len(mean), dim=1)]
        )
        basis = gains[:, None] * torch.svd_lowrank(centred * gains, min(most, *sample.shape))[2]
        return cls(mean, basis * _gain(centred @ basis))

    def of(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.basis


def _gain(centred: Tensor) -> Tensor:
    """What never varied gets none."""
    variance = centred.square().sum() / max(len(centred), 1)
    return torch.where(variance > 1e-12, variance.rsqrt(), 0.0)


class Projection(nn.Module):
    """Features [B, F] to unit vectors [B, D]. It learns within the components, with less room to memorise."""

    mean: Tensor
    basis: Tensor
    start: Tensor

    def __init__(self, components: Components, start: Tensor, offset: float) -> None:
        super().__init__()
        self.register_buffer("mean", components.mean)
        self.register_buffer("basis", components.basis)
        self.register_buffer("start", start)
        self.change = nn.Parameter(torch.zeros_like(start))
        self._offset = offset / start.shape[1] ** 0.5

    def forward(self, features: Tensor) -> Tensor:
        # Grouped so that ONNX Runtime folds the weights into one small matrix when it loads them.
        return self._unit((features - self.mean) @ (self.basis @ (self.start + self.change)))

    def untrained(self, features: Tensor) -> Tensor:
        return self._unit((features - self.mean) @ self.basis @ self.start)

    def _unit(self, vectors: Tensor) -> Tensor:
        vectors = vectors + self._offset
        return torch.div(vectors, (vectors * vectors).sum(1, keepdim=True).sqrt())


def aligned_projections(
    pictures: Tensor, texts: Tensor, paired: Tensor, width: int, stages: Sequence[int]
) -> tuple[Projection, Projection]:
    """For pictures and for texts, matched by a ridge regression on the rows that are `paired`."""
    looks = Components.fit(pictures, max(_COMPONENTS, width), stages)
    words = Components.fit(texts[paired] if paired.any() else texts, _TEXT_COMPONENTS)
    seen, said = looks.of(pictures), words.of(texts[paired])
    identity = torch.eye(seen.shape[1])
    ridge = torch.linalg.solve(seen[paired].T @ seen[paired] + _RIDGE * identity, seen[paired].T @ said)
    both = torch.cat([ridge * _gain(seen @ ridge), _LOOKS * identity], 1)
    axes = torch.linalg.svd(seen @ both, full_matrices=False)[2][:width].T
    # A rotation gives every segment of the quantizer an equal share of the variance.
    axes = axes @ nn.init.orthogonal_(torch.empty(axes.shape[1], width))
    start = both @ axes
    return (
        Projection(looks, start * _gain(seen @ start), _PICTURE_OFFSET),
        Projection(words, axes[: said.shape[1]], _TEXT_OFFSET),
    )

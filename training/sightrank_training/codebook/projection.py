"""The linear maps from the backbones' features to the space that is quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sightrank_training.pca import Pca, unit_gain

_COMPONENTS, _TEXT_COMPONENTS = 512, 64
_RIDGE = 20
# How much a picture's own components count, beside the part that predicts its description.
_APPEARANCE_WEIGHT = 0.7
# With an offset, a unit vector still shows how far its picture is from the average one.
_PICTURE_OFFSET, _TEXT_OFFSET = 1.0, 1e-3


class Projection(nn.Module):
    """Features [B, F] to unit vectors [B, D]. It learns only within the components, to limit overfitting."""

    mean: Tensor
    basis: Tensor
    start: Tensor

    def __init__(self, components: Pca, start: Tensor, offset: float) -> None:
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
    """The pictures' and the texts' projections, aligned by a ridge regression on the `paired` rows."""
    picture_pca = Pca(pictures.shape[1], max(_COMPONENTS, width)).fit(pictures, stages)
    text_pca = Pca(texts.shape[1], _TEXT_COMPONENTS).fit(texts[paired])
    picture_parts, text_parts = picture_pca(pictures), text_pca(texts[paired])
    identity = torch.eye(picture_parts.shape[1])
    inputs = picture_parts[paired]
    ridge = torch.linalg.solve(inputs.T @ inputs + _RIDGE * identity, inputs.T @ text_parts)
    both = torch.cat([ridge * unit_gain(picture_parts @ ridge), _APPEARANCE_WEIGHT * identity], 1)
    axes = torch.linalg.svd(picture_parts @ both, full_matrices=False)[2][:width].T
    # A rotation gives every segment of the quantizer an equal share of the variance.
    axes = axes @ nn.init.orthogonal_(torch.empty(axes.shape[1], width))
    start = both @ axes
    return (
        Projection(picture_pca, start * unit_gain(picture_parts @ start), _PICTURE_OFFSET),
        Projection(text_pca, axes[: text_parts.shape[1]], _TEXT_OFFSET),
    )

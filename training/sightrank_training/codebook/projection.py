"""The linear map from a backbone's features to the space that is quantized."""

import torch
from torch import Tensor, nn

_COMPONENTS = 512


class Projection(nn.Module):
    """Features [B, F] to unit vectors [B, D]. Untrained, it is a half-whitened PCA.

    It learns within the leading principal components, which leaves it less room to memorise.
    """

    mean: Tensor
    basis: Tensor
    start: Tensor

    def __init__(self, sample: Tensor, width: int, generator: torch.Generator) -> None:
        super().__init__()
        mean = sample.double().mean(0)
        centred = sample - mean
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(sample))
        count = min(max(_COMPONENTS, width), len(sample), len(variances))
        variances, axes = variances.flip(0)[:count].clamp_min(0), axes.flip(1)[:, :count]
        # Full whitening would make noise as loud as content. The floor covers axes with no variance.
        gains = (variances + 0.01 * variances.mean() + 1e-12) ** -0.25
        length = (variances * gains**2)[:width].sum().sqrt().clamp_min(1e-3)
        # A rotation gives every segment of the quantizer an equal share of the variance.
        start = torch.zeros(count, width)
        nn.init.orthogonal_(start[:width], generator=generator)
        self.register_buffer("mean", mean.float())
        self.register_buffer("basis", (axes * gains / length).float())
        self.register_buffer("start", start)
        self.change = nn.Parameter(torch.zeros_like(start))

    def forward(self, features: Tensor) -> Tensor:
        # Grouped so that ONNX Runtime folds the weights into one small matrix when it loads them.
        return _unit((features - self.mean) @ (self.basis @ (self.start + self.change)))

    def untrained(self, features: Tensor) -> Tensor:
        return _unit((features - self.mean) @ self.basis @ self.start)


def _unit(vectors: Tensor) -> Tensor:
    # The offset gives a direction to the mean itself, as in a catalogue of one picture.
    vectors = vectors + 1e-4
    return vectors / (vectors * vectors).sum(1, keepdim=True).sqrt()

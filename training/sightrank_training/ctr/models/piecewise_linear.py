"""The piecewise-linear encoding of a number, which can express an effect of any shape at any scale."""

import torch
from torch import Tensor, nn

from sightrank_training.pca import unit_gain

MIN_VARIANCE = 0.01
"""An input that varies less than this is not scaled up any further, which would amplify its noise."""


class PiecewiseLinear(nn.Module):
    """One column for each segment between two quantiles, and a flag for a missing value."""

    low: Tensor
    high: Tensor
    span: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, segments: int) -> None:
        super().__init__()
        self.width = segments + 1
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(segments))
        self.register_buffer("span", torch.ones(segments))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, values: Tensor) -> None:
        if len(known := values[~values.isnan()].sort().values):
            edges = _edges(known, self.width)
            self.low, self.high = edges[:-1].clone(), edges[1:].clone()
            self.span = (self.high - self.low).clamp(1e-30, 3e38)
        self.mean = (encoded := self._segments(values)).mean(0)
        self.gain = unit_gain(encoded - self.mean, MIN_VARIANCE)

    def _segments(self, values: Tensor) -> Tensor:
        """A missing number is put at the median, which is the best guess if training never saw one."""
        missing = values.isnan()[:, None]
        filled = torch.where(missing, self.low[len(self.low) // 2], values[:, None])
        clipped = torch.minimum(torch.maximum(filled, self.low), self.high)
        return torch.cat([(clipped - self.low) / self.span, missing.float()], 1)

    def forward(self, values: Tensor) -> Tensor:
        """[B] to [B, width]."""
        return (self._segments(values) - self.mean) * self.gain


def _edges(ordered: Tensor, count: int) -> Tensor:
    """Quantiles in which no value takes more than one segment, so a common one leaves room for the rest."""
    values: Tensor
    values, repeats = ordered.unique_consecutive(return_counts=True)
    if len(values) <= count:
        return values[torch.linspace(0, len(values) - 1, count).round().long()]
    masses = repeats.double()
    for _ in range(2 * count):
        masses = masses.clamp(max=masses.sum() / count)
    middles = masses.cumsum(0) - masses / 2
    wanted = torch.linspace(middles[0], middles[-1], count, dtype=torch.double)
    return values[torch.searchsorted(middles, wanted).clamp(max=len(values) - 1)]

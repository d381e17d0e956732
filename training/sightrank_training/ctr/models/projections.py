"""Fixed maps from numbers and vectors to inputs of total variance 1, fitted once to the training rows."""

import torch
from torch import Tensor, nn


class PiecewiseLinear(nn.Module):
    """A number as ramps between its quantiles, and a flag for missing: any shape of effect, at any scale."""

    low: Tensor
    high: Tensor
    span: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, ramps: int) -> None:
        super().__init__()
        self.width = ramps + 1
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(ramps))
        self.register_buffer("span", torch.ones(ramps))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, values: Tensor) -> None:
        if len(known := values[~values.isnan()].sort().values):
            edges = known[torch.linspace(0, len(known) - 1, self.width).long()]
            self.low, self.high = edges[:-1].clone(), edges[1:].clone()
            self.span = (self.high - self.low).clamp(1e-30, 3e38)
        self.mean, self.gain = _standardising(self._ramps(values))

    def _ramps(self, values: Tensor) -> Tensor:
        """A missing number stands at the median: the best guess, if training never missed one."""
        missing = values.isnan()[:, None]
        filled = torch.where(missing, self.low[len(self.low) // 2], values[:, None])
        clipped = torch.minimum(torch.maximum(filled, self.low), self.high)
        return torch.cat([(clipped - self.low) / self.span, missing.float()], 1)

    def forward(self, values: Tensor) -> Tensor:
        """[B] to [B, width]."""
        return (self._ramps(values) - self.mean) * self.gain


class Principal(nn.Module):
    """A vector's leading components. They are not whitened: the minor ones are mostly noise."""

    mean: Tensor
    basis: Tensor

    def __init__(self, inputs: int, components: int) -> None:
        super().__init__()
        self.width = min(inputs, components)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("basis", torch.zeros(inputs, self.width))

    def fit(self, vectors: Tensor) -> None:
        if len(present := vectors[vectors.abs().sum(1) > 0].double()):
            centred = present - present.mean(0)
            basis = torch.linalg.eigh(centred.T @ centred)[1][:, -self.width :]
            self.mean, self.basis = (
                present.mean(0).float(),
                (basis * _standardising(centred @ basis)[1]).float(),
            )

    def forward(self, vectors: Tensor) -> Tensor:
        """A missing vector, which is all zeros, becomes the average one."""
        return (vectors - self.mean) @ self.basis * (vectors.abs().sum(1, keepdim=True) > 0)


def _standardising(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """An input that never varied gets no gain: nothing can be learnt about it."""
    mean = inputs.mean(0)
    variance = (inputs - mean).square().sum(1).mean()
    return mean, torch.where(variance > 1e-8, variance.clamp(min=0.01).rsqrt(), 0.0)

"""How well pictures and texts are matched. Row i of one belongs to row i of the other."""

import math

import torch
from torch import Tensor, nn

from sightrank_training.distributed import gather


class ContrastiveLoss(nn.Module):
    """Eq. 13 in both directions, with a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, pictures: Tensor, texts: Tensor, described: Tensor) -> Tensor:
        """The loss of every rank's rows together, leaving out those that have no description."""
        keep = gather(described)
        return self.of(gather(pictures)[keep], gather(texts)[keep])

    def of(self, pictures: Tensor, texts: Tensor) -> Tensor:
        logits = self.log_scale.exp().clamp_max(100) * _similarities(pictures, texts)
        matches = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
        return -matches.sum() / (2 * max(1, len(matches)))


def recall(pictures: Tensor, texts: Tensor, top: int) -> float:
    """The share of pictures whose own text is among their `top` nearest."""
    similarities = _similarities(pictures, texts)
    nearer = (similarities > similarities.diagonal()[:, None] + 1e-6).sum(1)
    return float((nearer < top).float().mean())


def _similarities(pictures: Tensor, texts: Tensor) -> Tensor:
    return nn.functional.normalize(pictures, dim=1) @ texts.T

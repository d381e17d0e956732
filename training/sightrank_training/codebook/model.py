"""Everything that is trained between the two backbones."""

import torch
from torch import Tensor, nn

from sightrank_training.codebook.loss import ContrastiveLoss
from sightrank_training.codebook.projection import Projection
from sightrank_training.codebook.quantizer import Quantizer

ANCHOR = 0.5
"""Holds vectors near the untrained projection, so that they keep what no description mentions."""
FIRM_ANCHOR = 32
"""For a backbone that matches texts already. The contrastive loss would raise its minor details to the
size of its broad traits, and a CTR model, whose prior treats all components alike, would then learn less."""


class CodebookModel(nn.Module):
    def __init__(self, pictures: Projection, texts: Projection, quantizer: Quantizer, anchor: float) -> None:
        super().__init__()
        self.pictures = pictures
        self.texts = texts
        self.quantizer = quantizer
        self.contrastive = ContrastiveLoss()
        self._anchor = anchor

    def loss(self, pictures: Tensor, texts: Tensor, described: Tensor, beta: float | None) -> Tensor:
        """From backbone features. Without a β the quantizer is bypassed."""
        vectors = self.pictures(pictures)
        recovered = vectors if beta is None else self.quantizer.soft(vectors, beta)
        loss: Tensor = self.contrastive(recovered, self.texts(texts), described)
        # This term pulls codewords towards all the pictures, described or not, so that none falls out of use.
        loss = loss + _squared_distance(recovered, vectors.detach())
        if self._anchor:
            loss = loss + self._anchor * _squared_distance(vectors, self.pictures.untrained(pictures))
        return loss


def _squared_distance(left: Tensor, right: Tensor) -> Tensor:
    return torch.square(left - right).sum(1).mean()

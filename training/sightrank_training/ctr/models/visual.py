"""A picture's embedding, from its visual IDs (Yu et al., Eq. 18 and 19) and the vector that they quantize."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sightrank.spec import ModelSpec
from sightrank_training.ctr.models.blocks import Blocks
from sightrank_training.ctr.models.piecewise_linear import MIN_VARIANCE
from sightrank_training.pca import Pca

_COMPONENTS = 64
_PRIOR_SCALE = 0.3
_ADS_PER_FREE_CODE = 5_000


class CodebookWeights(NamedTuple):
    """One tensor of codewords for each position of the visual IDs, the coarse one first."""

    width: int
    codewords: list[Tensor]
    coarse: bool


class PictureEmbedder(nn.Module):
    """Embeds a picture as a projection of its vector, or of its codewords, plus a free row for each code.

    With few ads to a code, the paper's free rows memorise ads. So by default a free row is weighted by how
    many ads share its code.
    """

    codewords: Tensor
    trust: Tensor
    firsts: Tensor
    columns: Tensor

    def __init__(self, spec: ModelSpec, codebook: CodebookWeights, width: int, blocks: Blocks) -> None:
        super().__init__()
        sizes = [len(words) for words in codebook.codewords]
        self._free = spec.visual_tables == "free"
        self._from_vector = spec.visual_vector or not sizes
        self.pca = Pca(codebook.width, _COMPONENTS, MIN_VARIANCE)
        projects = self._from_vector or not self._free
        self._projection = blocks.add("picture", self.pca.width, scale=_PRIOR_SCALE) if projects else None
        # Each position's first row stands for "no picture".
        rows = sum(sizes) + len(sizes)
        self._codes = blocks.add("picture codes", rows, capped=not self._free) if sizes else None
        starts = [0, *accumulate(size + 1 for size in sizes)]
        self.register_buffer("firsts", torch.tensor(starts[:-1], dtype=torch.long), persistent=False)
        self.register_buffer("trust", torch.ones(starts[-1]))
        self.register_buffer("codewords", _widened(codebook), persistent=False)
        columns = _columns(len(sizes), codebook.coarse, width, self._free)
        self.register_buffer("columns", columns, persistent=False)

    def fit(self, ads: dict[str, Tensor]) -> None:
        self.pca.fit(self._vectors(ads))
        if self._codes and not self._free:
            sharing = torch.bincount(self._rows(ads).flatten(), minlength=len(self.trust))
            self.trust = sharing / (sharing + _ADS_PER_FREE_CODE)

    def _rows(self, ads: dict[str, Tensor]) -> Tensor:
        return ads["visual_ids"] + self.firsts

    def _vectors(self, ads: dict[str, Tensor]) -> Tensor:
        return ads["picture_vectors"] if self._from_vector else self.codewords[self._rows(ads)].sum(1)

    def reduce(self, ads: dict[str, Tensor]) -> Tensor:
        components: Tensor = self.pca(self._vectors(ads))
        return components

    def forward(self, ads: dict[str, Tensor], table: Tensor) -> Tensor:
        """[A, W]."""
        parts = [ads["picture_vectors"] @ self._projection.of(table)] if self._projection else []
        if self._codes:
            codes = nn.functional.embedding(self._rows(ads), self._codes.of(table) * self.trust[:, None])
            parts.append((codes * self.columns).sum(1))
        return sum(parts[1:], parts[0])


def _widened(codebook: CodebookWeights) -> Tensor:
    """Pads each codeword to the full width, so that a picture's rows sum to its quantized vector."""
    rows, column = [torch.zeros(0, codebook.width)], 0
    for position, words in enumerate(codebook.codewords):
        rows.append(nn.functional.pad(words, (column, codebook.width - column - words.shape[1], 1, 0)))
        column += 0 if codebook.coarse and position == 0 else words.shape[1]
    return torch.cat(rows)


def _columns(positions: int, coarse: bool, width: int, free: bool) -> Tensor:
    """Masks that give each segment its own columns, since the paper concatenates their embeddings."""
    mask = torch.ones(positions, width)
    if free and (segments := positions - coarse) > 0:
        mask[int(coarse) :, 1:] = torch.arange(width - 1) % segments == torch.arange(segments)[:, None]
    return mask

"""A picture's embedding, from its visual IDs (Yu et al., Eq. 18 and 19) and the vector that they quantize."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sightrank.spec import ModelSpec
from sightrank_training.ctr.models.blocks import Blocks
from sightrank_training.ctr.models.projections import Principal

_COMPONENTS = 64
_ADS_PER_FREE_CODE = 5_000


class Codebook(NamedTuple):
    """One tensor of codewords for each position of the visual IDs, the coarse one first."""

    width: int
    codewords: list[Tensor]
    coarse: bool


class Visual(nn.Module):
    """With few ads to a code, the paper's free tables memorise ads.

    So by default the embedding is a projection of the picture's vector, or of its codewords, and each
    code's free row counts only as far as many ads share it.
    """

    codewords: Tensor
    trust: Tensor
    firsts: Tensor
    columns: Tensor

    def __init__(self, spec: ModelSpec, codebook: Codebook, width: int, blocks: Blocks) -> None:
        super().__init__()
        sizes = [len(words) for words in codebook.codewords]
        self._free = spec.visual_tables == "free"
        self._from_vector = spec.visual_vector or not sizes
        self.principal = Principal(codebook.width, _COMPONENTS)
        projects = self._from_vector or not self._free
        self._projection = blocks.add("picture", self.principal.width) if projects else None
        # Each position's first row stands for "no picture".
        self._codes = (
            blocks.add("picture codes", sum(sizes) + len(sizes), capped=not self._free) if sizes else None
        )
        starts = [0, *accumulate(size + 1 for size in sizes)]
        self.register_buffer("firsts", torch.tensor(starts[:-1], dtype=torch.long), persistent=False)
        self.register_buffer("trust", torch.ones(starts[-1]))
        self.register_buffer("codewords", _widened(codebook), persistent=False)
        self.register_buffer(
            "columns", _columns(len(sizes), codebook.coarse, width, self._free), persistent=False
        )

    def fit(self, ads: dict[str, Tensor]) -> None:
        self.principal.fit(self._vectors(ads))
        if self._codes and not self._free:
            sharing = torch.bincount(self._rows(ads).flatten(), minlength=len(self.trust))
            self.trust = sharing / (sharing + _ADS_PER_FREE_CODE)

    def _rows(self, ads: dict[str, Tensor]) -> Tensor:
        return ads["ad_visual_ids"] + self.firsts

    def _vectors(self, ads: dict[str, Tensor]) -> Tensor:
        return ads["ad_picture"] if self._from_vector else self.codewords[self._rows(ads)].sum(1)

    def describe(self, ads: dict[str, Tensor]) -> Tensor:
        components: Tensor = self.principal(self._vectors(ads))
        return components

    def forward(self, ads: dict[str, Tensor], table: Tensor) -> Tensor:
        """[A, W]."""
        parts = [ads["ad_picture"] @ self._projection.of(table)] if self._projection else []
        if self._codes:
            codes = nn.functional.embedding(self._rows(ads), self._codes.of(table) * self.trust[:, None])
            parts.append((codes * self.columns).sum(1))
        return sum(parts[1:], parts[0])


def _widened(codebook: Codebook) -> Tensor:
    """Each codeword in its place in a full-width row, so a picture's rows sum to its quantized vector."""
    rows, column = [torch.zeros(0, codebook.width)], 0
    for position, words in enumerate(codebook.codewords):
        rows.append(nn.functional.pad(words, (column, codebook.width - column - words.shape[1], 1, 0)))
        column += 0 if codebook.coarse and position == 0 else words.shape[1]
    return torch.cat(rows)


def _columns(positions: int, coarse: bool, width: int, free: bool) -> Tensor:
    """The paper concatenates the segments' embeddings: each has its own share of the columns."""
    mask = torch.ones(positions, width)
    if free and (segments := positions - coarse) > 0:
        mask[int(coarse) :, 1:] = (
            torch.arange(width - 1) % segments == torch.arange(segments)[:, None]
        ).float()
    return mask

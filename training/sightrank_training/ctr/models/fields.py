"""Turns each side's tensors into one row of width `W` for each field. Every model kind starts from these."""

from typing import Any

import torch
from torch import Tensor, nn

from sightrank.features.ads import EncoderVersions
from sightrank.features.types import SIDES, Side
from sightrank.spec import Spec
from sightrank_training.ctr.models.blocks import Blocks
from sightrank_training.ctr.models.embedders import EMBEDDERS, Embedder
from sightrank_training.ctr.models.piecewise_linear import PiecewiseLinear
from sightrank_training.ctr.models.visual import CodebookWeights, PictureEmbedder
from sightrank_training.tensors import Tensors


class Fields(nn.Module):
    def __init__(
        self, spec: Spec, encoders: EncoderVersions, codebook: CodebookWeights | None, width: int
    ) -> None:
        super().__init__()
        self.width, self.blocks = width, Blocks()
        self.names: dict[Side, list[str]] = {side: [] for side in SIDES}
        """Each side's fields, in order."""
        self.embedders: Any = nn.ModuleDict()
        for group, embedder in EMBEDDERS.items():
            if sides := {name: f.side for name, f in spec.inputs.items() if f.kind.group == group}:
                self.embedders[group] = embedder(sides, self.blocks, width, encoders)
            for name, side in sides.items():
                # An ad's age changes, so it cannot be stored with the ad.
                self.names["candidate" if (side, group) == ("ad", "times") else side].append(name)
        self.popularity = PiecewiseLinear(4)
        self.blocks.add("popularity", self.popularity.width, behavioural=True)
        self.picture = PictureEmbedder(spec.model, codebook, width, self.blocks) if codebook else None
        if codebook:
            self.names["ad"].append(picture_field(spec))
        self.new_ad_gain = nn.Parameter(torch.zeros(width))

    def _embedders(self, side: Side, inputs: Tensors) -> dict[str, Embedder]:
        """The embedder of each of this side's tensors."""
        named = {f"{side}_{group}": each for group, each in self.embedders.items()}
        return {name: each for name, each in named.items() if name in inputs and name != "ad_times"}

    def _embed(self, side: Side, inputs: Tensors, table: Tensor) -> list[Tensor]:
        return [embed(side, inputs[n], table, inputs) for n, embed in self._embedders(side, inputs).items()]

    def fit(self, rows: Tensors, ads: Tensors) -> None:
        """Fits the fixed transforms to a sample of the training rows, and of their ads."""
        for side in SIDES:
            for name, embedder in self._embedders(side, sample := ads if side == "ad" else rows).items():
                embedder.fit(side, sample[name])
        self.popularity.fit(rows["ad_impressions"].log1p())
        if self.picture:
            self.picture.fit(ads)

    def reduce(self, ads: Tensors) -> Tensors:
        """Applies the fixed transforms to ads, such as a picture's principal components."""
        reduced = {name: embedder.reduce(ads[name]) for name, embedder in self._embedders("ad", ads).items()}
        return ads | reduced | ({"picture_vectors": self.picture.reduce(ads)} if self.picture else {})

    def ad(self, ads: Tensors, table: Tensor) -> Tensor:
        """[A, F, W], with the ID's field first. A new ad's other fields are scaled by a learnt gain."""
        parts = self._embed("ad", ads, table) + ([self.picture(ads, table)[:, None]] if self.picture else [])
        fields, impressions = torch.cat(parts, 1), ads["ad_impressions"]
        is_new = ads["ad_is_new"].float()[:, None]
        popularity = self.popularity(impressions.log1p()) * (1 - is_new) @ self.blocks["popularity"].of(table)
        content = fields[:, 1:] * (1 + is_new * self.new_ad_gain)[:, None]
        return torch.cat([fields[:, :1] + popularity[:, None], content], 1)

    def shared_tables(self, ad_fields: Tensor, ads: Tensors) -> Tensors:
        """The ad tables of every kind. In a history, an ad is the sum of its fields, its ID among them."""
        tables = {"item_embeddings": ad_fields.sum(1)} if "histories" in self.embedders else {}
        return tables | ({"ad_moments": ads["ad_times"].clone()} if "ad_times" in ads else {})

    def request(self, inputs: Tensors, table: Tensor) -> Tensor:
        """[B, F, W]. With no request features at all, it is one field of zeros."""
        return _joined(self._embed("request", inputs, table) or [table[None, :1]])

    def candidate(self, inputs: Tensors, ads: Tensors, table: Tensor) -> Tensor | None:
        """[N, F, W]. `ads` are the candidates' rows of the ad tables."""
        parts = self._embed("candidate", inputs, table)
        if "ad_moments" in ads:
            parts.append(self.embedders["times"].ages(ads["ad_moments"], inputs["impression_times"], table))
        return _joined(parts) if parts else None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def picture_field(spec: Spec) -> str:
    return spec.data.image or "image"

"""One torch module for each group of feature types. To add one, write it and list it in `EMBEDDERS`."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from sightrank.clock import HOUR
from sightrank.features.ads import EncoderVersions
from sightrank.features.types import SIDES, Side
from sightrank_training.ctr.models.blocks import Block, Blocks
from sightrank_training.ctr.models.feature_axes import FeatureAxis
from sightrank_training.ctr.models.lookup import lookup, pooled
from sightrank_training.ctr.models.piecewise_linear import MIN_VARIANCE, PiecewiseLinear
from sightrank_training.pca import Pca
from sightrank_training.tensors import Tensors

_OLDEST_HOURS = 24 * 365 * 10


class Embedder(nn.Module):
    """Turns a side's tensor of this group into one field for each feature: `[B, F, W]`."""

    def __init__(self, sides: dict[str, Side], blocks: Blocks, width: int, encoders: EncoderVersions) -> None:
        """`sides` names the group's features. Weights that need a prior are added to `blocks`."""
        super().__init__()

    def fit(self, side: Side, values: Tensor) -> None:
        """Fits any fixed transform to a sample of the training rows."""

    def reduce(self, values: Tensor) -> Tensor:
        """A fixed transform of an ad's values, which training applies once instead of in every batch."""
        return values


class CategoryEmbedder(Embedder):
    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        return lookup(values, table)


class ListEmbedder(Embedder):
    """A request's items sample one taste, so they are averaged. Each of an ad's items adds something."""

    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        lengths = _lengths(values).clamp(min=1)
        return pooled(values, table) / (lengths.sqrt() if side == "ad" else lengths)


class NumberEmbedder(Embedder):
    def __init__(self, sides: dict[str, Side], blocks: Blocks, width: int, encoders: EncoderVersions) -> None:
        super().__init__(sides, blocks, width, encoders)
        self.encodings = cast(Any, nn.ModuleDict({side: nn.ModuleList() for side in SIDES}))
        self._blocks: dict[Side, list[Block]] = {side: [] for side in SIDES}
        for name, side in sides.items():
            self.encodings[side].append(encoding := PiecewiseLinear(16))
            self._blocks[side].append(blocks.add(f"number {name}", encoding.width))
        by_side = {side: [name for name in sides if sides[name] == side] for side in SIDES}
        self.feature_axes = {f"encodings.{side}": FeatureAxis(names) for side, names in by_side.items()}

    def fit(self, side: Side, values: Tensor) -> None:
        for index, encoding in enumerate(self.encodings[side]):
            encoding.fit(values[:, index])

    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        columns = zip(self.encodings[side], values.unbind(1), self._blocks[side], strict=True)
        return torch.stack([encoding(column) @ block.of(table) for encoding, column, block in columns], 1)


class SentenceEmbedder(Embedder):
    def __init__(self, sides: dict[str, Side], blocks: Blocks, width: int, encoders: EncoderVersions) -> None:
        super().__init__(sides, blocks, width, encoders)
        pcas = [Pca(encoders.sentence_width, encoders.sentence_components, MIN_VARIANCE) for _ in sides]
        self.pcas: Any = nn.ModuleList(pcas)
        self.feature_axes = {"pcas": FeatureAxis([*sides])}
        self._blocks = [blocks.add(f"sentence {name}", pcas[0].width) for name in sides]

    def fit(self, side: Side, values: Tensor) -> None:
        for index, pca in enumerate(self.pcas):
            pca.fit(values[:, index])

    def reduce(self, values: Tensor) -> Tensor:
        return torch.stack([pca(values[:, index]) for index, pca in enumerate(self.pcas)], 1)

    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        return torch.stack([values[:, i] @ block.of(table) for i, block in enumerate(self._blocks)], 1)


class HistoryEmbedder(Embedder):
    """Maps the mean of the ads' item embeddings, and adds an embedding of the history's length."""

    def __init__(self, sides: dict[str, Side], blocks: Blocks, width: int, encoders: EncoderVersions) -> None:
        super().__init__(sides, blocks, width, encoders)
        self.lengths: Any = nn.ModuleList(lengths := [PiecewiseLinear(8) for _ in sides])
        self.gain = nn.Parameter(torch.zeros(len(sides), width))
        self.feature_axes = dict.fromkeys(("lengths", "gain"), FeatureAxis([*sides], dimension=0))
        self._blocks = []
        for name in sides:
            mapping = blocks.add(f"history {name}", width, scale=0.3, behavioural=True)
            self._blocks.append((mapping, blocks.add(f"length {name}", lengths[0].width, behavioural=True)))

    def fit(self, side: Side, values: Tensor) -> None:
        for index, encoding in enumerate(self.lengths):
            encoding.fit(_lengths(values)[:, index, 0].log1p())

    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        sums, lengths = history_sums(values, inputs["item_embeddings"])
        means, fields = sums / (lengths + 1), []
        for index, (mapping, by_length) in enumerate(self._blocks):
            mean, length = means[:, index], self.lengths[index](lengths[:, index, 0].log1p())
            fields.append(mean @ mapping.of(table) + mean * self.gain[index] + length @ by_length.of(table))
        return torch.stack(fields, 1)


class TimeEmbedder(Embedder):
    """Embeds a moment's hour and weekday in UTC or, for an ad's moment, its age when it is shown."""

    def __init__(self, sides: dict[str, Side], blocks: Blocks, width: int, encoders: EncoderVersions) -> None:
        super().__init__(sides, blocks, width, encoders)
        # The segments are fixed, each about twice as long as the last, since ads outgrow any log's ages.
        self.age = PiecewiseLinear(16)
        self.age.fit(torch.linspace(0, math.log1p(_OLDEST_HOURS), self.age.width))
        self._blocks: dict[Side, list[Block]] = {side: [] for side in SIDES}
        for name, side in sides.items():
            self._blocks[side].append(blocks.add(f"time {name}", self.age.width if side == "ad" else 24 + 7))

    def forward(self, side: Side, values: Tensor, table: Tensor, inputs: Tensors) -> Tensor:
        starts = torch.tensor([block.start for block in self._blocks[side]], device=values.device)
        hours, is_known = values.clamp(min=0) // HOUR, values != 0
        by_hour, by_weekday = starts + hours % 24, starts + 24 + hours // 24 % 7
        return lookup(by_hour * is_known, table) + lookup(by_weekday * is_known, table)

    def ages(self, moments: Tensor, shown: Tensor, table: Tensor) -> Tensor:
        hours = (shown[:, None] - moments).float().clamp(min=0) / HOUR
        columns = zip(
            torch.where(moments != 0, hours.log1p(), torch.nan).unbind(1), self._blocks["ad"], strict=True
        )
        return torch.stack([self.age(column) @ block.of(table) for column, block in columns], 1)


# Stored models depend on this order, so a new group goes last.
EMBEDDERS: dict[str, type[Embedder]] = {
    "categories": CategoryEmbedder,
    "lists": ListEmbedder,
    "numbers": NumberEmbedder,
    "sentences": SentenceEmbedder,
    "histories": HistoryEmbedder,
    "times": TimeEmbedder,
}


def history_sums(histories: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of each history's item embeddings, and its length."""
    lengths = _lengths(histories)
    # Padding points at row 0, which is the unknown ad and not zeros, so its share is taken out.
    return pooled(histories, items) - (histories.shape[2] - lengths) * items[0], lengths


def _lengths(rows: Tensor) -> Tensor:
    return (rows > 0).float().sum(2, keepdim=True)

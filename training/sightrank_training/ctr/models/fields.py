"""Turns each side's arrays into one row of width `W` for each field. Every model kind starts from these."""

import torch
from torch import Tensor, nn

from sightrank.features.ads import EncoderVersions
from sightrank.registry.model_card import TRAITS
from sightrank.spec import Side, Spec
from sightrank_training.ctr.models.blocks import Blocks
from sightrank_training.ctr.models.lookup import lookup, pooled
from sightrank_training.ctr.models.projections import PiecewiseLinear, Principal
from sightrank_training.ctr.models.visual import Codebook, Visual

Tensors = dict[str, Tensor]

_SENTENCE_COMPONENTS = 48


def _lengths(rows: Tensor) -> Tensor:
    return (rows > 0).float().sum(2, keepdim=True)


class Fields(nn.Module):
    def __init__(self, spec: Spec, encoders: EncoderVersions, codebook: Codebook | None, width: int) -> None:
        super().__init__()
        self.width = width
        self.blocks = blocks = Blocks()
        self.names: dict[Side, list[str]] = {
            side: _names(spec, side) for side in ("request", "ad", "candidate")
        }
        self._numbers: dict[Side, list[str]] = {side: spec.names(side, "number") for side in self.names}
        self._sentences, self._histories = spec.names(type="sentence"), spec.names(type="ads")

        self.numbers = nn.ModuleDict(
            {side: nn.ModuleList(PiecewiseLinear(16) for _ in n) for side, n in self._numbers.items()}
        )
        self.sentences = nn.ModuleList(
            Principal(encoders.sentence_width, _SENTENCE_COMPONENTS) for _ in self._sentences
        )
        self.lengths = nn.ModuleList(PiecewiseLinear(8) for _ in self._histories)
        self.popularity = PiecewiseLinear(4)
        for name in spec.names(type="number"):
            blocks.add(f"number {name}", 17)
        for name in self._sentences:
            blocks.add(f"sentence {name}", min(encoders.sentence_width, _SENTENCE_COMPONENTS))
        for name in self._histories:
            blocks.add(f"history {name}", width, behavioural=True)
            blocks.add(f"length {name}", 9, behavioural=True)
        blocks.add("popularity", self.popularity.width, behavioural=True)
        self.visual = Visual(spec.model, codebook, width, blocks) if codebook else None
        if codebook:
            self.names["ad"].append(picture_field(spec))
        self.history_gain = nn.Parameter(torch.zeros(len(self._histories), width))
        self.new_ad_gain = nn.Parameter(torch.zeros(width))

    def fit(self, rows: Tensors, ads: Tensors) -> None:
        """Fits the fixed maps to a sample of the training rows, and of their ads."""
        for side in self.names:
            for index, ramps in enumerate(self._ramps(side)):
                ramps.fit((ads if side == "ad" else rows)[f"{side}_numbers"][:, index])
        for index, principal in enumerate(self.sentences):
            principal.fit(ads["ad_sentences"][:, index])  # type: ignore[operator]
        for index, lengths in enumerate(self.lengths):
            lengths.fit(_lengths(rows["histories"])[:, index, 0].log1p())  # type: ignore[operator]
        self.popularity.fit(rows["ad_impressions"].log1p())
        if self.visual:
            self.visual.fit(ads)

    def _ramps(self, side: Side) -> list[PiecewiseLinear]:
        return [module for module in self.numbers[side].children() if isinstance(module, PiecewiseLinear)]

    def describe(self, ads: Tensors) -> Tensors:
        """Narrows pictures and sentences. Nothing here is trained, so training does it once."""
        described = dict(ads)
        if self.visual:
            described["ad_picture"] = self.visual.describe(ads)
        if self._sentences:
            parts = [
                principal(ads["ad_sentences"][:, index]) for index, principal in enumerate(self.sentences)
            ]
            described["ad_sentences"] = torch.stack(parts, 1)
        return described

    def ad(self, ads: Tensors, table: Tensor) -> Tensor:
        """[A, F, W], the ID's field first. A new ad leans on its content by a gain of its own."""
        parts = self._plain("ad", ads, table)
        for index, name in enumerate(self._sentences):
            parts.append((ads["ad_sentences"][:, index] @ self.blocks[f"sentence {name}"].of(table))[:, None])
        if self.visual:
            parts.append(self.visual(ads, table)[:, None])
        fields, impressions = torch.cat(parts, 1), ads["ad_impressions"]
        is_new = (impressions == 0).float()[:, None]
        popularity = self.popularity(impressions.log1p()) * (1 - is_new) @ self.blocks["popularity"].of(table)
        content = fields[:, 1:] * (1 + is_new * self.new_ad_gain)[:, None]
        return torch.cat([fields[:, :1] + popularity[:, None], content], 1)

    def traits(self, ad_fields: Tensor) -> Tensors:
        """What a history carries of each ad: its ID, and what it looks like and says."""
        return {TRAITS: ad_fields.sum(1)} if self._histories else {}

    def request(self, inputs: Tensors, table: Tensor) -> Tensor:
        """[B, F, W]. With no request features at all, one field of zeros."""
        parts = self._plain("request", inputs, table)
        if self._histories:
            histories, traits = inputs["histories"], inputs[TRAITS]
            lengths = _lengths(histories)
            # Padding points at row 0, which is the unknown ad and not zeros.
            total = pooled(histories, traits) - (histories.shape[2] - lengths) * traits[0]
            tastes = total / (lengths + 1)
            for index, name in enumerate(self._histories):
                taste, length = tastes[:, index], self.lengths[index](lengths[:, index, 0].log1p())
                mapped = taste @ self.blocks[f"history {name}"].of(table) + taste * self.history_gain[index]
                parts.append((mapped + length @ self.blocks[f"length {name}"].of(table))[:, None])
        return _joined(parts or [table[None, :1]])

    def candidate(self, inputs: Tensors, table: Tensor) -> Tensor | None:
        """[N, F, W]."""
        return _joined(parts) if (parts := self._plain("candidate", inputs, table)) else None

    def _plain(self, side: Side, inputs: Tensors, table: Tensor) -> list[Tensor]:
        parts = []
        if (categories := inputs.get(f"{side}_categories")) is not None:
            parts.append(lookup(categories, table))
        if (lists := inputs.get(f"{side}_lists")) is not None:
            # A request's list is a sample of one taste, while each of an ad's tags adds something.
            lengths = _lengths(lists).clamp(min=1)
            parts.append(pooled(lists, table) / (lengths.sqrt() if side == "ad" else lengths))
        for index, (name, ramps) in enumerate(zip(self._numbers[side], self._ramps(side), strict=True)):
            parts.append(
                (ramps(inputs[f"{side}_numbers"][:, index]) @ self.blocks[f"number {name}"].of(table))[
                    :, None
                ]
            )
        return parts


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def picture_field(spec: Spec) -> str:
    return spec.data.image or "image"


def _names(spec: Spec, side: Side) -> list[str]:
    """In the order of the fields."""
    groups = (("category",), ("tags", "words"), ("number",), ("sentence", "ads"))
    return [name for types in groups for name, f in spec.inputs.items() if f.side == side and f.type in types]

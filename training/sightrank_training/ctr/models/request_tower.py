"""The part of the default model that large logs get: an MLP on the request's context and its last ads."""

import torch
from torch import Tensor, nn

from sightrank.features.pairs import RECENT
from sightrank_training.ctr.models.embedders import history_sums
from sightrank_training.ctr.models.feature_axes import FeatureAxis
from sightrank_training.ctr.models.fields import Fields
from sightrank_training.ctr.models.lookup import lookup
from sightrank_training.tensors import Tensors

_UNITS, _DROPOUT = 256, 0.1
_MASKS = 64


class RequestTower(nn.Module):
    def __init__(self, fields: Fields, user: str | None, histories: list[str]) -> None:
        super().__init__()
        names, width = fields.names["request"], fields.width
        # The user stays out, or the tower would memorise users.
        is_context = [float(name != user and name not in histories) for name in names] or [1.0]
        self.register_buffer("is_context", torch.tensor(is_context)[:, None], persistent=False)
        first = names.index(histories[0]) if histories else 0
        self._histories = slice(first, first + len(histories))
        recent = [f"{name} {age}" for name in histories for age in range(RECENT)]
        parts = [
            "",
            *(f"{name} field" for name in histories),
            *recent,
            *(f"{name} sum" for name in histories),
        ]
        self.feature_axes = {"layers.0.weight": FeatureAxis(parts)}
        inputs = len(parts) * width
        self.layers = nn.Sequential(nn.Linear(inputs, _UNITS), nn.BatchNorm1d(_UNITS), nn.ReLU())
        self.top, self.chooser = nn.Linear(_UNITS, width), nn.Linear(_UNITS, width + 1)
        for parameter in self.top.parameters():
            nn.init.zeros_(parameter)

    def forward(self, fields: Tensor, inputs: Tensors) -> Tensor:
        """The hidden units, [B, U]. A mean loses what was just clicked, so the last ads come apart."""
        parts = [(fields * self.get_buffer("is_context")).sum(1, keepdim=True)]
        if "request_histories" in inputs:
            sums, lengths = history_sums(inputs["request_histories"], inputs["item_embeddings"])
            recent = lookup(inputs["recent_rows"].flatten(1), inputs["item_embeddings"])
            parts += [fields[:, self._histories], recent, sums / lengths.clamp(min=1).sqrt()]
        units: Tensor = self.layers(torch.cat(parts, 1).flatten(1))
        if not self.training:
            return units
        # Rows take turns with a few dropout masks, since drawing one for each would cost a fifth of a step.
        masks = nn.functional.dropout(units.new_ones(_MASKS, _UNITS), _DROPOUT)
        return units * masks.repeat(len(units) // _MASKS + 1, 1)[: len(units)]

    def choice_loss(self, units: Tensor, ad_vectors: Tensor, inputs: Tensors) -> Tensor:
        """Asks which of the batch's ads was clicked, which teaches far more than a row's one label.

        It has a head of its own that is never served, since it also learns which ads were shown to whom.
        """
        clicked = inputs["click"].nonzero()[:, 0]
        ads, answers = inputs["candidate_rows"].unique(return_inverse=True)
        choices = self.chooser(units.index_select(0, clicked).float()) @ ad_vectors.index_select(0, ads).T
        losses = nn.functional.cross_entropy(choices, answers[clicked], reduction="none")
        return losses @ (inputs["click"] * inputs["weight"])[clicked]

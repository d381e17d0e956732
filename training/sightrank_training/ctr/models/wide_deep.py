"""The models of the USM paper: `lr`, `deep`, `wide_deep` and `wide_deep_usm` (Niu et al., Eq. 12 and 13).

A row's columns are a wide weight, a vector, and a weight for the cross with each common ad value.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sightrank_training.ctr.models.base import CtrModel, mlp, with_one
from sightrank_training.ctr.models.feature_axes import FeatureAxis
from sightrank_training.ctr.models.fields import Fields
from sightrank_training.ctr.models.usm import Usm
from sightrank_training.tensors import Tensors

CROSSES = 20


class WideDeep(CtrModel):
    """The MLP's first layer is a sum over the sides, so only the layers after it run for each candidate."""

    def __init__(
        self,
        fields: Fields,
        wide: bool,
        crosses: int,
        hidden: list[int],
        usm: Callable[[int], Usm] | None = None,
    ) -> None:
        super().__init__(fields)
        self.crosses, self._wide, self._make_usm = crosses, wide, usm
        self._vector = slice(1, fields.width - crosses)
        width = fields.width - crosses - 1
        sizes = {side: max(len(names), side == "request") for side, names in fields.names.items()}
        widths = {side: size * width for side, size in sizes.items() if hidden and size}
        self.first = nn.ModuleDict(
            {side: nn.Linear(n, hidden[0], side == "ad") for side, n in widths.items()}
        )
        self.feature_axes = {
            f"first.{side}.weight": FeatureAxis(fields.names[side] or [""]) for side in widths
        }
        self.layers = mlp([*hidden, 1])
        # PyTorch's default start weakens the signal at each layer, until the prior prunes every embedding.
        for layer in (*self.first.values(), *self.layers):
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
        self.usm = usm(hidden[0]) if usm else None
        if self.usm:
            channels = self.usm.channels(fields.names["request"], fields.names["ad"])
            self.feature_axes |= {
                "usm.weight": FeatureAxis(channels, 0),
                "usm.gain": FeatureAxis(channels, 0, True),
            }

    def first_stage(self) -> CtrModel | None:
        return UsmRegression(self.fields, self._make_usm(1), self._vector) if self._make_usm else None

    def _split(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The fields' vectors, [rows, F, D], and the sums of their wide weights and crosses' weights."""
        total, vectors = fields.sum(1), fields[:, :, self._vector]
        wide = torch.cat([total[:, :1], total[:, self._vector.stop :]], 1)
        return vectors, wide if self._wide else torch.zeros_like(wide)

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        vectors, wide = self._split(fields)
        crossed = [ads["ad_crosses"]] if self.crosses else []
        stored = {"ad_vector": torch.cat([torch.ones_like(wide[:, :1]), *crossed, wide[:, :1]], 1)}
        if self.first:
            term, usm = self.usm.ad_part(vectors) if self.usm else (0.0, {})
            stored |= usm | {"ad_hidden": self.first["ad"](vectors.flatten(1)) + term}
        return stored

    def request_part(self, fields: Tensor, inputs: Tensors) -> Tensors:
        vectors, wide = self._split(fields)
        parts = {"vector": with_one(wide)}
        if self.first:
            term, usm = self.usm.request_part(vectors) if self.usm else (0.0, {})
            parts |= usm | {"hidden": self.first["request"](vectors.flatten(1)) + term}
        return parts

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        logits = super().join(request, ads, candidates)
        vectors, wide = (None, None) if candidates is None else self._split(candidates)
        if self.first:
            hidden = ads["ad_hidden"] + request["hidden"]
            if vectors is not None:
                hidden = hidden + self.first["candidate"](vectors.flatten(1))
            hidden = self.usm.join(request, ads, hidden) if self.usm else hidden
            logits = logits + self.layers(hidden).flatten()
        return logits if wide is None else logits + wide[:, 0]


class UsmRegression(CtrModel):
    """Stage one: a logistic regression on U (Eq. 4), which gives the embeddings a short path to the loss."""

    def __init__(self, fields: Fields, usm: Usm, vector: slice) -> None:
        super().__init__(fields)
        self.usm, self._vector = usm, vector

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        term, stored = self.usm.ad_part(fields[:, :, self._vector])
        ones = torch.ones_like(fields[:, 0, :1])
        return stored | {"ad_vector": torch.cat([ones, ones * term], 1)}

    def request_part(self, fields: Tensor, inputs: Tensors) -> Tensors:
        term, parts = self.usm.request_part(fields[:, :, self._vector])
        return parts | {"vector": with_one(torch.ones_like(fields[:, 0, :1]) * term)}

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        return self.usm.join(request, ads, super().join(request, ads, candidates)[:, None]).flatten()

"""The models of the USM paper: `lr`, `deep`, `wide_deep` and `wide_deep_usm` (Niu et al., Eq. 12 and 13).

A row's columns are a wide weight, a vector, and a weight for the cross with each common ad value.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sightrank_training.ctr.models.base import CtrModel, dot, mlp
from sightrank_training.ctr.models.fields import Fields, Tensors
from sightrank_training.ctr.models.usm import Usm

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
        self.first = nn.ModuleDict(
            {
                side: nn.Linear(size * width, hidden[0], side == "ad")
                for side, size in sizes.items()
                if hidden and size
            }
        )
        self.layers = mlp([*hidden, 1])
        # PyTorch's default start weakens the signal at each layer, until the prior prunes every embedding.
        for layer in (*self.first.values(), *self.layers):
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
        self.usm = usm(hidden[0]) if usm else None

    def first_stage(self) -> CtrModel | None:
        return UsmRegression(self.fields, self._make_usm(1), self._vector) if self._make_usm else None

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        stored = {"ad_bias": fields[:, :, 0].sum(1)} if self._wide else {}
        if self.crosses:
            stored["ad_crossed"] = ads["ad_crosses"] * 1
        if self.first:
            vectors = fields[:, :, self._vector]
            term, usm = self.usm.ad_part(vectors) if self.usm else (0.0, {})
            stored |= usm | {"ad_hidden": self.first["ad"](vectors.flatten(1)) + term}
        return stored

    def request_part(self, fields: Tensor) -> Tensors:
        total = fields.sum(1)
        parts = {"bias": total[:, 0]} if self._wide else {}
        if self.crosses:
            parts["crosses"] = total[:, self._vector.stop :]
        if self.first:
            vectors = fields[:, :, self._vector]
            term, usm = self.usm.request_part(vectors) if self.usm else (0.0, {})
            parts |= usm | {"hidden": self.first["request"](vectors.flatten(1)) + term}
        return parts

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        terms = []
        if self._wide:
            terms += [ads["ad_bias"], request["bias"]]
            terms += [] if candidates is None else [candidates[:, :, 0].sum(1)]
        if self.crosses:
            terms.append(dot(request["crosses"], ads["ad_crossed"]))
        if self.first:
            hidden = ads["ad_hidden"] + request["hidden"]
            if candidates is not None:
                hidden = hidden + self.first["candidate"](candidates[:, :, self._vector].flatten(1))
            terms.append(self.layers(self.usm.join(request, ads, hidden) if self.usm else hidden)[:, 0])
        return sum(terms[1:], terms[0])


class UsmRegression(CtrModel):
    """Stage one: a logistic regression on U (Eq. 4), which gives the embeddings a short path to the loss."""

    def __init__(self, fields: Fields, usm: Usm, vector: slice) -> None:
        super().__init__(fields)
        self.usm, self._vector = usm, vector

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        term, stored = self.usm.ad_part(fields[:, :, self._vector])
        return stored | {"ad_term": torch.zeros_like(fields[:, 0, :1]) + term}

    def request_part(self, fields: Tensor) -> Tensors:
        term, parts = self.usm.request_part(fields[:, :, self._vector])
        return parts | {"term": torch.zeros_like(fields[:, 0, :1]) + term}

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        return self.usm.join(request, ads, ads["ad_term"] + request["term"])[:, 0]

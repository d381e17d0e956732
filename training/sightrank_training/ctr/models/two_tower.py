"""The CTR model of the visual-ID paper (Yu et al., Eq. 20 to 22)."""

import torch
from torch import Tensor, nn

from sightrank.spec import ModelSpec
from sightrank_training.ctr.models.base import mlp, with_one
from sightrank_training.ctr.models.dot_product import DotProduct
from sightrank_training.ctr.models.feature_axes import FeatureAxis
from sightrank_training.ctr.models.fields import Fields
from sightrank_training.tensors import Tensors


class Tower(nn.Module):
    """The sum of the fields, plus an MLP that starts at zero and so adds only what the data supports."""

    def __init__(self, fields: list[str], width: int, hidden: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(max(len(fields), 1) * width, hidden[0]), *mlp([*hidden, width]))
        self.feature_axes = {"layers.0.weight": FeatureAxis(fields or [""])}
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, fields: Tensor) -> Tensor:
        output: Tensor = fields.sum(1) + self.layers(fields.flatten(1))
        return output


class TwoTower(DotProduct):
    """The paper's `additive` head sums a user's term and an ad's, so it orders ads alike for every user."""

    def __init__(self, fields: Fields, spec: ModelSpec) -> None:
        super().__init__(fields)
        hidden = spec.hidden or [32]
        self.request_tower = Tower(fields.names["request"], fields.width, hidden)
        self.ad_tower = Tower(fields.names["ad"], fields.width, hidden)
        self._additive = spec.head == "additive"

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        ad = self.ad_tower(fields)
        vector = torch.zeros_like(ad[:, 1:]) if self._additive else ad[:, 1:]
        return {"ad_vector": torch.cat([torch.ones_like(ad[:, :1]), vector, ad[:, :1]], 1)}

    def request_part(self, fields: Tensor, inputs: Tensors) -> Tensors:
        return {"vector": with_one(self.request_tower(fields))}

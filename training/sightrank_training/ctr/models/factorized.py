"""The default model: each side is the sum of its fields, and the join is one short dot product.

On a small log its accuracy comes from the learnt priors in `posterior.py`, and more width or an MLP adds
nothing. Validation decides whether a log gets the two optional parts. A row's columns are a bias, a vector,
and a second bias that counts only for new ads.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sightrank.features.pairs import pair_names
from sightrank.spec import Spec
from sightrank_training.ctr.models.base import Part, Recipe, with_one
from sightrank_training.ctr.models.dot_product import DotProduct
from sightrank_training.ctr.models.fields import Fields
from sightrank_training.ctr.models.pair_join import PairJoin
from sightrank_training.ctr.models.request_tower import RequestTower
from sightrank_training.tensors import Tensors

_WITH_TOWER = Recipe(table_rate=0.05, layer_rate=0.01, decay=0.5, prior=0.25, ad_dropout=0.1)


class Factorized(DotProduct):
    def __init__(self, fields: Fields, spec: Spec, parts: tuple[Part, ...]) -> None:
        super().__init__(fields)
        self.parts, width = parts, fields.width
        self.average_request = nn.Parameter(torch.zeros(width))
        self.tower = (
            RequestTower(fields, spec.data.user_id, spec.names(type="ads")) if "tower" in parts else None
        )
        self.pair_join = PairJoin(*pair_names(spec), width) if "pairs" in parts else None
        self.paired = not self.tower
        if parts:  # either would lean on the user, and fail a new one
            self.recipe = replace(_WITH_TOWER if self.tower else self.recipe, user_dropout=0.2)

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        ad, is_new = fields.sum(1), ads["ad_is_new"].float()[:, None]
        bias, vector = ad[:, :1], ad[:, 1:-1]
        # The request's first vector column also scales the ad's bias: some users follow popularity more.
        first, total_bias = vector[:, :1] + bias, bias + is_new * ad[:, -1:]
        stored = torch.cat([torch.ones_like(bias), first, vector[:, 1:], is_new, total_bias], 1)
        return {"ad_vector": stored} | (
            {"ad_hidden": self.pair_join.from_ad(stored)} if self.pair_join else {}
        )

    def with_bias(self, tables: Tensors, bias: Tensor) -> Tensors:
        """The pair join reads the logit, and learnt it without this bias."""
        undone = (
            {"ad_hidden": tables["ad_hidden"] - self.pair_join.from_logit(bias)} if self.pair_join else {}
        )
        return super().with_bias(tables, bias) | undone

    def request_part(self, fields: Tensor, inputs: Tensors) -> Tensors:
        vector, outputs = fields.sum(1) + self.average_request, {}
        if self.tower:
            units = self.tower(fields, inputs)
            vector, outputs = vector + self.tower.top(units), {"units": units} if self.training else {}
        outputs["vector"] = with_one(vector)
        return outputs | (
            {"hidden": self.pair_join.from_request(outputs["vector"])} if self.pair_join else {}
        )

    def logits(self, request: Tensors, ads: Tensors, inputs: Tensors, table: Tensor) -> Tensor:
        logits = super().logits(request, ads, inputs, table)
        return self.pair_join(logits, request, ads, inputs) if self.pair_join else logits

    def extra_loss(self, request: Tensors, ad_tables: Tensors, inputs: Tensors) -> Tensor | float:
        return self.tower.choice_loss(request["units"], ad_tables["ad_vector"], inputs) if self.tower else 0.0

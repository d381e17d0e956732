"""The default model: each side is the sum of its fields, and the join is one short dot product.

Its accuracy comes from the learnt priors in `posterior.py`. On a small log, more width or an MLP adds
nothing. A row's columns are a bias, a vector, and a second bias that counts only for new ads.
"""

import torch
from torch import Tensor, nn

from sightrank_training.ctr.models.base import with_one
from sightrank_training.ctr.models.dot_product import DotProduct
from sightrank_training.ctr.models.fields import Fields
from sightrank_training.tensors import Tensors


class Factorized(DotProduct):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.average_request = nn.Parameter(torch.zeros(fields.width))

    def ad_part(self, fields: Tensor, ads: Tensors) -> Tensors:
        ad, is_new = fields.sum(1), (ads["ad_impressions"] == 0).float()[:, None]
        bias, vector = ad[:, :1], ad[:, 1:-1]
        # The request's first vector column also scales the ad's bias: some users follow popularity more.
        first, total_bias = vector[:, :1] + bias, bias + is_new * ad[:, -1:]
        columns = [torch.ones_like(bias), first, vector[:, 1:], is_new, total_bias]
        return {"ad_vector": torch.cat(columns, 1)}

    def request_part(self, fields: Tensor) -> Tensors:
        return {"vector": with_one(fields.sum(1) + self.average_request)}

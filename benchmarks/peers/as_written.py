"""Wide&Deep-USM with U built in full for every candidate, as the paper writes it."""

import torch
from torch import nn

from benchmarks.workload import AD_FIELDS, REQUEST_FIELDS
from tests.support.usm_reference import UsmAsWritten


class UnfoldedUsm(nn.Module):
    """Replaces the folded module, with its weights. USM skips each side's first field, its ID."""

    def __init__(self, folded):
        super().__init__()
        self.layer = UsmAsWritten(folded, len(REQUEST_FIELDS), len(AD_FIELDS), rank=3)

    def ad_part(self, fields):
        return 0.0, {"ad_usm": fields[:, 1:] * 1}

    def request_part(self, fields):
        return 0.0, {"usm": fields[:, 1:]}

    def join(self, request, ads, hidden):
        vectors = ads["ad_usm"]
        return hidden + self.layer(torch.cat([request["usm"].expand(vectors.shape[0], -1, -1), vectors], 1))

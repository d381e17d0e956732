"""The join of the models whose sides each end in one vector."""

from torch import Tensor, nn

from sightrank_training.ctr.models.base import CtrModel, dot
from sightrank_training.ctr.models.fields import Tensors


class DotProduct(CtrModel):
    """The first column of `ad_vector` is 1, which picks out the other sides' biases."""

    paired = True

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        logits = dot(request["vector"], ads["ad_vector"]) + ads["ad_bias"]
        if candidates is None:
            return logits
        others = ads["ad_vector"] + nn.functional.pad(request["vector"][:, 1:], (1, 0))
        return logits + (candidates.sum(1) * others).sum(1)

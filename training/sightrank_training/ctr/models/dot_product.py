"""The join of the models whose sides each end in one vector."""

from torch import Tensor, nn

from sightrank_training.ctr.models.base import CtrModel
from sightrank_training.tensors import Tensors


class DotProduct(CtrModel):
    """The ads' vectors start with a 1, which picks out the request's bias."""

    paired = True

    def join(self, request: Tensors, ads: Tensors, candidates: Tensor | None) -> Tensor:
        logits = super().join(request, ads, candidates)
        if candidates is None:
            return logits
        # The candidate's own bias, and its product with both other sides.
        others = ads["ad_vector"][:, :-1] + nn.functional.pad(request["vector"][:, 1:-1], (1, 0))
        return logits + self.dot(candidates.sum(1), others)

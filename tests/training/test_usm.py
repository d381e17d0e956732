import pytest
import torch

from sightrank_training.ctr.models.usm import Usm
from tests.support.usm_reference import UsmAsWritten

CANDIDATES = 6


def both_forms(request_fields, ad_fields, rank, width):
    torch.manual_seed(0)
    folded = Usm(list(range(request_fields)), list(range(ad_fields)), rank, width, outputs=7).double()
    return folded, UsmAsWritten(folded, request_fields, ad_fields, rank)


@pytest.mark.parametrize("requests", [1, CANDIDATES])
@pytest.mark.parametrize(
    ("request_fields", "ad_fields", "rank", "width"),
    [(3, 2, 2, 16), (3, 2, 3, 100), (2, 3, 4, 16), (4, 3, 3, 16), (3, 4, 4, 8), (1, 1, 3, 3), (0, 3, 3, 16)],
)
def test_the_fold_gives_the_outputs_and_gradients_of_usm_as_written(
    requests, request_fields, ad_fields, rank, width
):
    folded, written = both_forms(request_fields, ad_fields, rank, width)
    request = torch.randn(requests, request_fields, width, dtype=torch.double, requires_grad=True)
    ads = torch.randn(CANDIDATES, ad_fields, width, dtype=torch.double, requires_grad=True)

    (request_term, factors), (ad_term, stored) = folded.request_part(request), folded.ad_part(ads)
    ours = folded.join(factors, stored, request_term + ad_term)
    theirs = written(torch.cat([request.expand(CANDIDATES, -1, -1), ads], 1))

    def gradients(output):
        return torch.autograd.grad(output.sin().sum(), [request, ads, folded.weight], materialize_grads=True)

    # The pooling matrix is made in float32.
    torch.testing.assert_close((ours, gradients(ours)), (theirs, gradients(theirs)), atol=1e-5, rtol=1e-5)


def test_u_has_the_papers_size():
    folded, written = both_forms(3, 2, rank=3, width=100)
    assert folded.weight.shape[:2] == (80, 98 + 32 + 15)
    assert written.features(torch.zeros(1, 5, 100)).shape == (1, 11_600)

import pytest
import torch

from sightrank_training.codebook.loss import ContrastiveLoss
from sightrank_training.codebook.quantizer import Quantizer


def unit_vectors(count, seed=0):
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.normalize(points, dim=1)


def fitted(coarse=True, scale=1.0):
    quantizer = Quantizer(8, [6] * coarse + [5, 5], coarse)
    quantizer.fit(scale * unit_vectors(300), seed=0)
    return quantizer


def as_written(quantizer, vector, beta):
    """Algorithm 1, for one picture."""

    def blend(book, point):
        distances = torch.stack([(point - codeword).norm() for codeword in book.codewords])
        return torch.softmax(-beta / book.gap * distances, 0) @ book.codewords

    *_, first, second = books = quantizer.codebooks
    centre = blend(books[0], vector) if quantizer.coarse else 0
    residual = vector - centre
    return centre + torch.cat([blend(first, residual[:4]), blend(second, residual[4:])])


@pytest.mark.parametrize("coarse", [True, False])
def test_soft_quantization_and_its_gradients_match_the_paper(coarse):
    quantizer, vectors = fitted(coarse).double(), unit_vectors(7, seed=1).double().requires_grad_()
    fast, plain = (
        quantizer.soft(vectors, 3),
        torch.stack([as_written(quantizer, each, 3) for each in vectors]),
    )
    torch.testing.assert_close(fast, plain)
    gradients = (
        torch.autograd.grad(x.sin().sum(), [vectors, *quantizer.parameters()]) for x in (fast, plain)
    )
    torch.testing.assert_close(*gradients)


def test_hard_quantization_is_the_limit_of_soft():
    quantizer, vectors = fitted(), unit_vectors(50, seed=1)
    torch.testing.assert_close(quantizer.hard(vectors)[1], quantizer.soft(vectors, 1e6))


@pytest.mark.parametrize("scale", [0.1, 100])
def test_assignments_go_from_soft_to_nearly_hard_at_any_scale(scale):
    book = fitted(scale=scale).codebooks[0]
    first, last = (book.assignments(scale * unit_vectors(300), beta).amax(1).mean() for beta in (1, 10))
    assert first < 0.8 and last > 0.95


def test_a_vector_on_a_codeword_has_a_finite_gradient():
    quantizer = fitted()
    vectors = quantizer.codebooks[0].codewords.detach().clone().requires_grad_()
    quantizer.soft(vectors, 10).sum().backward()
    assert all(each.grad.isfinite().all() for each in (vectors, *quantizer.parameters()))


def test_the_loss_is_cross_entropy_both_ways_over_the_described_rows():
    pictures, texts, described = unit_vectors(6), unit_vectors(6, seed=1), torch.arange(6) < 4
    logits = 10 * pictures[:4] @ texts[:4].T
    plain = sum(torch.nn.functional.cross_entropy(each, torch.arange(4)) for each in (logits, logits.T)) / 2
    torch.testing.assert_close(ContrastiveLoss()(pictures, texts, described), plain)
    assert ContrastiveLoss()(pictures, texts, torch.zeros(6, dtype=torch.bool)) == 0

import numpy as np
import torch
from sklearn.decomposition import PCA

from sightrank_training.pca import Pca


def test_components_are_those_of_an_exact_pca_with_a_total_variance_of_one():
    random = np.random.default_rng(0)
    vectors = (
        3
        + random.normal(size=(500, 200))
        * 0.9 ** np.arange(200)
        @ np.linalg.qr(random.normal(size=(200, 200)))[0]
    )
    with_missing = torch.tensor(np.r_[vectors, np.zeros((50, 200))], dtype=torch.float32)
    ours, exact = (
        Pca(200, 10).fit(with_missing)(with_missing).numpy(),
        PCA(10, svd_solver="full").fit_transform(vectors),
    )
    np.testing.assert_allclose(np.abs(ours[:500]), np.abs(exact) / exact.var(0).sum() ** 0.5, atol=1e-3)
    assert not ours[500:].any()


def test_vectors_that_never_vary_give_nothing_for_any_other_vector():
    assert not Pca(8, 4).fit(torch.full((30, 8), 0.1))(torch.randn(5, 8)).any()

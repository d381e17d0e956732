from functools import partial

import numpy as np
import pytest
import torch

from sightrank.spec import CodebookSpec
from sightrank_training.codebook.backbones import PictureBackbone, TextBackbone
from sightrank_training.codebook.model import CodebookModel
from sightrank_training.codebook.pairs import FrozenPairs, TunedPairs
from sightrank_training.codebook.plan import plan_for
from sightrank_training.codebook.projection import aligned_projections
from sightrank_training.codebook.quantizer import Quantizer
from sightrank_training.codebook.trainer import Collapsed, check_usage, train_codebook
from tests.support.pairs import features, partly_described
from tests.support.shapes import shapes


def train(pairs, **settings):
    return train_codebook(CodebookSpec(**{"width": 16} | settings), pairs, torch.device("cpu"))


@pytest.mark.parametrize(
    ("pictures", "coarse", "fine"), [(1, 1, 1), (100, 4, 4), (5_000, 128, 32), (5_000_000, 2048, 256)]
)
def test_sizes_follow_the_catalogue(pictures, coarse, fine):
    assert plan_for(CodebookSpec(), pictures).sizes == [coarse, fine, fine, fine, fine]


def test_training_matches_held_out_pictures_to_their_texts_and_keeps_what_texts_omit():
    pictures, texts, unsaid = features(1_500)
    trained = train(FrozenPairs(pictures, texts))
    assert trained.metrics["recall_at_10"] > 5 * 10 / trained.metrics["held_out_pairs"]
    assert min(map(min, trained.usage)) > 0
    vectors = trained.projection(torch.from_numpy(pictures)).detach().numpy()
    unexplained = np.linalg.lstsq(vectors, unsaid)[1].sum()
    assert unexplained < 0.3 * np.square(unsaid).sum()


def test_broad_traits_stay_the_largest_when_texts_match_every_detail():
    random = np.random.default_rng(0)
    pictures = (random.normal(size=(2_000, 48)) * np.arange(1, 49) ** -0.5).astype(np.float32)
    texts = pictures + 0.1 * random.normal(size=pictures.shape).astype(np.float32)
    projection = train(FrozenPairs(pictures, list(texts), knows_text=True), quantization="none").projection

    def leading_share(project):
        variances = torch.linalg.eigvalsh(project(torch.from_numpy(pictures)).detach().T.cov())
        return float(variances[-2:].sum() / variances.sum())

    assert leading_share(projection) > 0.9 * leading_share(projection.untrained)


def test_unrelated_texts_stop_the_warm_up_early():
    random = np.random.default_rng(0)
    pictures, texts = random.normal(size=(2, 300, 64)).astype(np.float32)
    assert len(train(FrozenPairs(pictures, list(texts)), quantization="kmeans", epochs=100).history) < 50


@pytest.mark.parametrize(
    ("settings", "sizes", "stages"),
    [
        ({}, [8, 4, 4, 4, 4], {"warm-up", "quantized"}),
        ({"coarse": False, "segments": 2, "codewords": 7}, [7, 7], {"warm-up", "quantized"}),
        ({"quantization": "kmeans", "coarse_codewords": 3, "segments": 1}, [3, 4], {"warm-up"}),
        ({"quantization": "none", "batch_size": 1_000}, [], {"warm-up"}),
    ],
)
def test_ablations_are_settings(settings, sizes, stages):
    trained = train(partly_described(400), epochs=2, **settings)
    assert [len(counts) for counts in trained.usage] == sizes
    assert {epoch["stage"] for epoch in trained.history} == stages


def test_the_seed_decides_the_codebook():
    first, again, other = (train(partly_described(200), epochs=1, seed=seed).usage for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("count", [1, 2, 100])
def test_pictures_with_no_descriptions_are_clustered_by_their_looks(count):
    pictures = features(count)[0]
    trained = train(FrozenPairs(pictures, [None] * count), width=32)
    assert not trained.history and min(trained.usage[0]) > 0
    torch.testing.assert_close(trained.projection(torch.from_numpy(pictures)).norm(dim=1), torch.ones(count))


def test_a_catalogue_of_a_few_pictures_repeated_still_trains():
    pictures, texts, _ = features(3)
    rows = [0] * 90 + [1] * 8 + [2] * 2
    trained = train(
        FrozenPairs(pictures[rows], [texts[row] for row in rows]), coarse_codewords=32, codewords=32
    )
    assert sorted(trained.usage[0])[-3:] == [2, 8, 90]


def test_codewords_that_fall_out_of_use_are_a_collapse():
    with pytest.raises(Collapsed, match="visual ID 1 uses only 1 of its 4"):
        check_usage([[5, 5], [3, 3, 2, 2]], [[5, 5], [10, 0, 0, 0]])


def test_gradients_reach_both_encoders_and_every_codebook(backbones):
    files, descriptions = zip(*shapes(24), strict=True)
    loaders = [partial(bytes, data) for data in files]
    pairs = TunedPairs(
        PictureBackbone(backbones[0]), TextBackbone(backbones[1], "cls"), loaders, descriptions
    )
    pictures, texts = pairs(pairs.load(np.arange(24)))
    projections = aligned_projections(
        pictures.detach(), texts.detach(), torch.ones(24).bool(), 8, pairs.stages
    )
    model = CodebookModel(*projections, Quantizer(8, [3, 3, 3], coarse=True), anchor=0)
    model.quantizer.fit(model.pictures(pictures).detach(), seed=0)

    model.loss(pictures, texts, torch.from_numpy(pairs.described), beta=2).backward()
    first_layers = [next(pairs.picture_backbone.parameters()), next(pairs.text_backbone.parameters())]
    assert all(each.grad.abs().sum() > 0 for each in (*first_layers, *model.parameters()))


def test_near_copies_of_two_pictures_are_not_a_collapse():
    pictures, texts, _ = features(2)
    copies = np.tile(pictures, (50, 1)) + np.random.default_rng(0).normal(0, 1e-3, (100, 24)).astype(
        np.float32
    )
    assert train(FrozenPairs(copies, texts * 50)).metrics["quantization_error"] < 0.05

"""Simulated ads in families. A family's pictures are alike, and its appeal is no linear function of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.nn.functional import normalize

from sightrank.arrays import sigmoid
from sightrank.evaluation import Predictions
from sightrank.graphs import Graph
from sightrank.registry.model_card import AD_GRAPH, EMBEDDINGS
from sightrank_export.ctr import export_model
from sightrank_training.ctr import lookalikes
from sightrank_training.ctr.lookalikes import Lookalikes
from tests.support.simulation import (
    impressions,
    predictions,
    trainer_for,
    training_data_for,
    with_noise_for_pictures,
)

FAMILIES, ADS, SHOWN = 150, 1_200, 2_000
RANDOM = np.random.default_rng(0)
FAMILY = np.arange(ADS) % FAMILIES
PICTURES = RANDOM.normal(size=(FAMILIES, 32))[FAMILY] + 0.3 * RANDOM.normal(size=(ADS, 32))
TRUTH = sigmoid(-4 + 0.5 * RANDOM.normal(size=FAMILIES)[FAMILY] + 0.2 * RANDOM.normal(size=ADS))
CLICKS = RANDOM.binomial(SHOWN, TRUTH)
REPORT = impressions(ADS) | {"ad": np.arange(ADS), "click": CLICKS, "shown": np.full(ADS, SHOWN)}
VECTORS = normalize(torch.from_numpy(PICTURES).float())


def rows_of_ads(ads):
    same = np.ones(len(ads))
    return Predictions(0.02 * same, CLICKS[ads] / SHOWN, SHOWN * same, -same, np.arange(len(ads)), same > 0)


def known(ads, earlier=None):
    return Lookalikes.of(VECTORS[ads], rows_of_ads(np.array(ads)), earlier)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The first 900 ads are for training."""
    roles = {"impressions": "shown", "user_id": None, "time": None}
    with training_data_for(tmp_path_factory.mktemp("families"), REPORT, roles, features={}, train={}) as data:
        trainer, past = (
            with_noise_for_pictures(trainer_for(data)),
            data.rows.where(lambda b: b["order"] < 900),
        )
        pictures = np.float32([PICTURES[int(ad.ad_id or 0)] for ad in data.dataset.ads])
        trainer = replace(trainer, ads=trainer.ads | {"picture_vectors": pictures})
        yield trainer, trainer.final(trainer.trial(past), past)[0], data.rows


def test_biases_are_a_gaussian_processs(monkeypatch):
    monkeypatch.setattr(lookalikes, "_ADS_AT_ONCE", 100)
    found = known([*range(450)])
    vectors, errors, noise = found.vectors.numpy(), found.errors.numpy(), 1 / found.precisions.numpy()
    half = np.average(errors**2 - noise, weights=(noise + 0.25) ** -2) / 2
    plain = GaussianProcessRegressor(half * RBF(0.5), alpha=half + noise, optimizer=None).fit(vectors, errors)
    assert found.biases(VECTORS[450:]).numpy() == pytest.approx(plain.predict(VECTORS[450:]), abs=1e-4)
    assert found.biases(torch.zeros(1, 32)) == 0


def test_new_ads_start_from_their_families_and_old_ads_are_left_alone(trained):
    trainer, learner, rows = trained
    with_them, found = predictions(learner, trainer, rows).pctr, learner.lookalikes
    learner.lookalikes = None
    without, learner.lookalikes = predictions(learner, trainer, rows).pctr, found
    fits = [np.corrcoef(np.log(pctr[900:]), np.log(TRUTH[900:]))[0, 1] for pctr in (with_them, without)]
    assert fits[0] > 0.8 and fits[1] < 0.6
    assert with_them[900:].mean() == pytest.approx(TRUTH[900:].mean(), rel=0.06)
    assert (with_them[:900] == without[:900]).all()


def test_the_ad_graph_adds_them(trained, tmp_path):
    trainer, learner, rows = trained
    export_model(learner, rows, trainer.ads, tmp_path)
    tokens = learner.layout.translation(rows.dataset.vocabularies, rows.dataset.token_count)
    inputs = trainer.ads | {"ad_categories": tokens[trainer.ads["ad_categories"]]}
    [stored] = Graph(tmp_path / AD_GRAPH).run(inputs | {"embeddings": np.load(tmp_path / EMBEDDINGS)})
    request = np.r_[learner.model.average_request.detach(), 1]
    served = sigmoid(learner.calibration.scale * stored @ request)[next(iter(rows))["ad"]]
    assert served == pytest.approx(predictions(learner, trainer, rows).pctr, rel=1e-4)


def test_a_warm_start_keeps_its_parents_ads_and_merges_those_that_return():
    parent = known([*range(300)])
    child = known([*range(290, 310)], parent)
    assert len(child.vectors) == 310
    assert np.corrcoef(parent.biases(VECTORS[600:]), child.biases(VECTORS[600:]))[0, 1] > 0.97


def test_the_best_known_ads_are_kept_up_to_the_cap(monkeypatch):
    whole = known([*range(300)])
    monkeypatch.setattr(lookalikes, "MAX_ADS", 50)
    assert known([*range(300)]).precisions.tolist() == sorted(whole.precisions.tolist(), reverse=True)[:50]

"""The default model's optional parts, on simulated users who return to a few ads of their own."""

import shutil
from collections import Counter

import numpy as np
import pytest

from sightrank.api import Candidate, ScoreRequest
from sightrank.evaluation import auc
from sightrank.features.pairs import VALUE_BITS, recent_rows
from sightrank.registry.model_card import model_card
from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.predict import predict
from sightrank_pipelines.train import train
from sightrank_pipelines.training_data import load_training_data
from sightrank_service.service import Service
from sightrank_training.ctr import pair_counting, trainer
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.checkpoint import load_learner
from sightrank_training.ctr.pair_counting import PairCounter, token_hash
from tests.support.explanations import assert_explains
from tests.support.shop import read_rows
from tests.support.simulation import (
    impressions,
    predictions,
    scored_by,
    spec_for,
    trainer_for,
    training_data_for,
)

USERS, ADS = 400, 1_000
OWN = np.random.default_rng(0).integers(ADS, size=(USERS, 5))
FEATURES = {"site": {"side": "request", "type": "category"}, "seen": {"side": "request", "type": "ads"}}


def habits(rows, seed=1, day=0):
    random = np.random.default_rng(seed)
    user, click = random.integers(USERS, size=rows), random.random(rows) < 0.3
    ad = np.where(click, OWN[user, random.integers(5, size=rows)], random.integers(ADS, size=rows))
    seen = [
        "|".join(map(str, random.integers(ADS + 50, size=length))) for length in random.integers(6, size=rows)
    ]
    made = {
        "user": user,
        "ad": ad,
        "click": click.astype(int),
        "site": random.integers(3, size=rows),
        "seen": seen,
    }
    return impressions(rows, day=day) | made


LOG, FRESH = habits(20_000), habits(3_000, seed=2, day=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its log is too small for a tower to be tried or to win, so that is forced."""
    folder = tmp_path_factory.mktemp("habits")
    workspace = Workspace(Settings(workspace=folder / "workspace"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_TOWER_FROM_ROWS", 0)
        patch.setattr(trainer, "is_better", lambda *trials: True)
        train(workspace, spec_for(folder, LOG, features=FEATURES), warm_start=False, promote=True)
    workspace.database.engine.dispose()
    return workspace


@pytest.mark.parametrize(
    ("log", "parts"), [(LOG, ("pairs",)), (impressions(20_000), ())], ids=["habits", "tastes"]
)
def test_a_log_gets_pairs_only_if_they_help(tmp_path, log, parts):
    with training_data_for(tmp_path, log, features={}, train={}) as data:
        trial = trainer_for(data).trial(data.rows)
    assert trial.learner.model.parts == parts
    assert auc(trial.validation.groups()["old"]) > (0.95 if parts else 0.75)


@pytest.mark.parametrize("with_ad_columns", [False, True])
def test_training_files_and_requests_agree(trained, tmp_path, with_ad_columns):
    fresh = FRESH | {
        "seen": [
            f"{seen}|{ad}" if ad % 3 else seen for seen, ad in zip(FRESH["seen"], FRESH["ad"], strict=True)
        ]
    }
    fresh |= {"user": fresh["user"] + 20} | ({"image_sha256": [""] * 3_000} if with_ad_columns else {})
    spec, card = spec_for(tmp_path, fresh, features=FEATURES), model_card(trained)
    assert card.details.parts == ("pairs", "tower")
    with load_training_data(trained, spec) as data:
        in_torch = predictions(load_learner(trained, card), data.trainer(spec), data.rows).pctr
    predict(trained, spec.data.log, tmp_path / "out.csv", None)
    assert [float(row["pctr"]) for row in read_rows(tmp_path / "out.csv")] == pytest.approx(
        in_torch, abs=2e-5
    )
    for row, others in zip(range(6), (0, 0, 5, 5, 200, 200), strict=True):
        ads, features = (
            [fresh["ad"][row], *range(ADS - 100, ADS - 100 + others)],
            {"site": int(fresh["site"][row]), "seen": fresh["seen"][row]},
        )
        results = scored_by(trained, ads, user_id=str(fresh["user"][row]), features=features)
        assert results[0].pctr == pytest.approx(in_torch[row], abs=2e-5)


def test_an_explanation_credits_a_habit_to_the_user_and_the_ad(trained):
    own, other = str(OWN[8, 0]), str(OWN[9, 0])
    features = {"site": 1, "seen": [other, "3"]}
    request = ScoreRequest([Candidate(own, 1), Candidate(other, 1), Candidate("unknown", 1)], "8", features)
    effects = assert_explains(Service(trained), request)
    assert effects[own]["user"] > effects[other]["user"] + 0.5
    assert effects[own]["ad"] > effects[other]["ad"] + 0.5


def test_a_warm_start_carries_the_pairs_on_without_a_deleted_users(trained, tmp_path):
    workspace = Workspace(Settings(workspace=shutil.copytree(trained.folder, tmp_path / "workspace")))
    workspace.users.erase("7")
    before = load_learner(workspace, model_card(workspace)).pairs
    assert train(
        workspace, spec_for(tmp_path, FRESH, features=FEATURES), warm_start=True, promote=True
    ).promoted
    after = load_learner(workspace, model_card(workspace)).pairs

    def of(user, pairs):
        return {
            *pairs.keys[pairs.keys & VALUE_BITS == np.uint64(token_hash("user", user)) & VALUE_BITS].tolist()
        }

    assert len(of("7", before)) > 20 and not of("7", after)
    assert of("8", before) < of("8", after)
    own, other = (result.pctr for result in scored_by(workspace, [OWN[8, 0], OWN[9, 0]], user_id="8"))
    assert own > 0.7 > 0.2 > other


def counted(tmp_path, log):
    """The counts that each row sees in training, those that it would be served, and the pairs."""
    with training_data_for(tmp_path, log, features={}) as data:
        fitting = trainer_for(data)
        learner = fitting.fit(data.rows, trainer.Plan(32, 1))
        batcher, rows = Batcher(learner, data.dataset, fitting.ads), next(iter(data.rows))
        batcher.counter = counter = PairCounter(data.rows, learner.layout, None)
        inputs = batcher.inputs(rows, False)
        seen = [
            batcher.pair_inputs(counter.pairs, inputs, False, each)["pair_counts"] for each in (True, False)
        ]
    return *seen, counter.pairs


def test_counts_are_those_of_the_log_and_no_row_sees_its_own_label(tmp_path):
    in_training, served, _ = counted(tmp_path, FRESH)
    rows = list(zip(FRESH["user"], FRESH["ad"], FRESH["click"], strict=True))
    plain = Counter(rows)
    assert served[:, 1] / 0.9 == pytest.approx(
        np.array([[plain[user, ad, 0], plain[user, ad, 1]] for user, ad, _ in rows])
    )
    flipped = counted(tmp_path, FRESH | {"click": np.r_[1 - FRESH["click"][0], FRESH["click"][1:]]})[0]
    assert (flipped[0] == in_training[0]).all() and (flipped != in_training).any()


def test_the_commonest_pairs_are_kept_up_to_the_cap(tmp_path, monkeypatch):
    whole = counted(tmp_path, FRESH)[2]
    monkeypatch.setattr(pair_counting, "MAX_PAIRS", 500)
    capped = counted(tmp_path, FRESH)[2]
    assert len(capped.keys) == 500 < len(whole.keys)
    assert capped.counts.sum() == pytest.approx(np.sort(whole.counts.sum(1))[-499:].sum())


def test_a_historys_last_ads_skip_its_gaps():
    assert recent_rows(np.array([[[4, 0, 5, 6, 0, 7, 0]], [[0, 9, 0, 0, 0, 0, 0]]])).tolist() == [
        [[7, 6, 5]],
        [[9, 0, 0]],
    ]
    assert recent_rows(np.array([[[3]]])).tolist() == [[[3, 0, 0]]]


def test_a_large_log_with_no_request_features_gets_no_tower(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("sightrank_training.ctr.trainer._TOWER_FROM_ROWS", 1_000)
    spec = spec_for(tmp_path, impressions(3_000), {"user_id": None}, train={"epochs": 1})
    assert "tower" not in model_card(workspace, train(workspace, spec, False, True).model).details.parts

"""A running system gains and loses features, and outgrows its codebook and its demo."""

import re
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest

from sightrank.api import Candidate, Event, ScoreRequest
from sightrank.clock import DAY
from sightrank.errors import Invalid
from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import promote
from sightrank.spec import load_spec
from sightrank_cli.demo.world import World
from sightrank_pipelines.codebook_reuse import with_live_text_model
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.prune import prune
from sightrank_pipelines.train import train
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.training_loop import Plan
from tests.support.loop import Loop, built
from tests.support.shop import Shop
from tests.support.simulation import impressions, predictions, spec_for, trainer_for, training_data_for

STYLE = {"style": {"side": "ad", "type": "category"}}


def test_a_feature_is_declared_logged_learnt_and_dropped_while_its_callers_go_on(
    workspace, clock, tmp_path, capfd
):
    def retrain(**mood):
        features = STYLE | ({"mood": {"side": "request", "type": "category"} | mood} if mood else {})
        done = train(
            workspace, spec_for(tmp_path, first, {"log": str(loop.log)}, features=features), True, False
        )
        promote(workspace, done.model)
        loop.step()
        return done

    def a_day(with_mood):
        """Users keep their tastes, but click a third as often when sad."""
        for _ in range(4):
            log, moods = (
                impressions(1_500, loop.random.integers(1e6)),
                loop.random.choice(["happy", "sad"], 1_500),
            )
            requests = [
                ScoreRequest([Candidate(str(ad), 1)], str(user), {"mood": str(mood)} if with_mood else None)
                for user, ad, mood in zip(log["user"], log["ad"], moods, strict=True)
            ]
            shown = [Event("impression", a.request_id, a.results[0].ad_id) for a in loop.score_all(requests)]
            clicks = loop.random.random(1_500) < log["truth"] * np.where(moods == "sad", 0.4, 1.2)
            loop.send(
                shown + [Event("click", each.request_id, each.ad_id) for each in compress(shown, clicks)]
            )
            loop.step(DAY / 4)
        loop.build()

    def lift():
        ads = [str(ad) for ad in range(40)]
        happy, sad = (loop.score(ads, "2", features={"mood": mood}).results for mood in ("happy", "sad"))
        return sum(result.pctr for result in happy) / sum(result.pctr for result in sad)

    train(workspace, spec := spec_for(tmp_path, first := impressions(8_000)), False, True)
    loop = Loop(Shop(None, workspace.folder, "", "", ""), clock, live_correction=False)
    with pytest.raises(Invalid, match="no model has the request feature 'mood'"):
        lift()
    a_day(with_mood=False)
    retrain(use=False)
    assert lift() == 1
    a_day(with_mood=True)
    assert {row["mood"] for row in built(loop.log)} == {None, "happy", "sad"}
    assert retrain(use=True).refusals == []
    assert lift() == pytest.approx(3, rel=0.3)
    assert evaluate(workspace, spec.data.log, None, None)["all"]["auc"] > 0.65
    assert "mood is missing in 8,000 rows" in capfd.readouterr().err

    a_day(with_mood=True)
    assert "log loss" in retrain().refusals[0]
    a_day(with_mood=True)
    retrain()
    for _ in range(2):
        prune(loop.shop.workspace(model_retention_days=0))
        loop.step()
        assert lift() == 1
    assert len(workspace.bundles.ids("model")) == 2


EXTRAS = {
    "tone": {"side": "request", "type": "category"},
    "seen": {"side": "request", "type": "ads"},
    "age": {"side": "request", "type": "number"},
    "price": {"side": "ad", "type": "number"},
    "match": {"side": "candidate", "type": "number"},
}


@pytest.mark.parametrize(
    ("kind", "parts"),
    [("factorized", ("pairs", "tower")), ("two_tower", ()), ("wide_deep", ()), ("wide_deep_usm", ())],
)
def test_every_kind_keeps_what_it_knew_when_features_come_go_and_move(tmp_path, kind, parts):
    log, random = impressions(6_000), np.random.default_rng(0)
    for prefix in ("", "new_"):
        log |= {f"{prefix}{name}": random.integers(5, size=6_000) for name in EXTRAS} | {
            f"{prefix}price": log["ad"] % 7
        }
    before = STYLE | EXTRAS
    after = {f"new_{name}": each for name, each in EXTRAS.items()} | dict(reversed(before.items()))
    del after["tone"]
    plan, rates, parent = Plan(512, 150), [], None
    for name, features in (("before", before), ("after", after)):
        with training_data_for(tmp_path / name, log, features=features, model={"kind": kind}) as data:
            trainer = replace(trainer_for(data), parent=parent)
            learner, _, loop = trainer._start(data.rows, plan, parts, parent, data.rows)
            if parent is None:
                loop.train("Training", None)
            rates.append(predictions(parent := learner, trainer, data.rows).pctr)
    assert np.corrcoef(rates[0], log["truth"])[0, 1] > 0.6
    assert np.corrcoef(*rates)[0, 1] > 0.95


def test_the_demos_codebook_and_ads_shape_no_real_model_and_an_outgrown_codebook_is_replaced(
    workspace, tmp_path, backbones, capfd
):
    quick = [
        f"codebook.image_model={backbones[0]}",
        f"codebook.text_model={backbones[1]}",
        "codebook.epochs=1",
        "train.epochs=1",
    ]

    def codebook_of(folder, ads, seed):
        spec = load_spec(World(ads, 20, seed).write(folder, 2_000), quick)
        with load_training_data(workspace, spec) as data:
            return spec, len(data.catalogue), data.trainer(spec).encoders.codebook

    demo = train(
        workspace, load_spec(World(90, 20).write(workspace.folder / "demo", 2_000), quick), False, True
    )
    spec, ads, first = codebook_of(tmp_path / "own", 40, 1)
    assert (ads, first != demo.codebook) == (40, True)
    with pytest.raises(Invalid, match="the demo's model"):
        train(workspace, spec, True, True)
    assert codebook_of(tmp_path / "more", 100, 1)[2] == first
    assert codebook_of(tmp_path / "many", 200, 1)[2] != first
    assert f"{first} is outgrown: it was trained on 20% of the pictures" in capfd.readouterr().err


def test_a_spec_that_names_no_text_model_keeps_the_live_models(shop):
    workspace, named = shop.workspace(), shop.spec.read_text()
    (unnamed := shop.spec.with_name("unnamed.toml")).write_text(re.sub("text_model = .*", "", named))
    with load_training_data(workspace, load_spec(unnamed)) as data:
        assert data.trainer(data.dataset.spec).encoders == model_card(workspace).encoders
    other = load_spec(unnamed, ["codebook.text_model=another"])
    assert with_live_text_model(workspace, other).codebook.text_model == "another"


def test_what_the_demos_model_served_is_left_out_of_a_real_models_log(workspace, tmp_path, clock):
    quick, served = ["model.visual=false", "train.epochs=1"], []
    for folder in (workspace.folder / "demo", tmp_path / "own"):
        spec = World(30, 20).write(folder, 2_000)
        train(workspace, load_spec(spec, quick), False, True)
        loop = Loop(Shop(None, workspace.folder, "", "", ""), clock)
        served.append(loop.score(["ad1"]).request_id)
        loop.send([Event("impression", served[-1], "ad1")])
        loop.step()
    clock.advance(DAY)
    assert loop.build().lost == 0
    assert [row["request_id"] for row in built(loop.log)] == served[1:]

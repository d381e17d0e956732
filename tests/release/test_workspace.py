"""Today's code opens whatever the release stored, on SQLite and on PostgreSQL with Redis."""

from contextlib import ExitStack

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from sightrank.api import ScoreRequest
from sightrank.features.ads import adopt_creatives
from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import promote
from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.encodings import content_hash
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.training_data import load_training_data
from sightrank_service.service import Service
from sightrank_training.ctr.checkpoint import load_learner
from tests.support.explanations import assert_explains
from tests.support.processes import RedisServer, eventually
from tests.support.release import ReleasedWorkspace, check_out_release, rates, stored
from tests.support.shop import read_rows, request_for, shop_world, write_rows, write_shop
from tests.support.simulation import predictions
from tests.support.traffic import accepted, put, repeatedly, same


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def original(request, release, backbones, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("released"), {}
    with ExitStack() as stack:
        if request.param == "postgresql":
            stack.callback((redis := RedisServer(folder)).kill)
            settings = {"database_url": request.getfixturevalue("postgres").create(), "redis_url": redis.url}
        spec = write_shop(folder / "data", backbones, rows=6_000)
        yield ReleasedWorkspace(spec, folder / "workspace", settings).write(release)


@pytest.fixture
def released(original, request, tmp_path):
    """A copy for one test."""
    if url := original.settings.get("database_url"):
        return original.copy(tmp_path / "copy", database_url=request.getfixturevalue("postgres").create(url))
    return original.copy(tmp_path / "copy")


@pytest.fixture
def start(released):
    with ExitStack() as stack:

        def start(**settings):
            stack.callback((server := released.server(**settings)).stop)
            return server

        yield start


def test_every_pctr_ad_profile_and_key_is_as_it_was_and_a_rollback_works(released, start):
    server, bundles = start(), {path: path.read_bytes() for path in released.folder.glob("bundles/*/*.*")}
    assert rates(server, released.spec) == same(released.rates[released.live])
    for path, today in stored(server).items():
        then = released.stored[path]  # a record has since gained fields
        assert today == (today | then if isinstance(then, dict) else then)
    reached = {
        name: [
            server.client(key).get(f"/v1/{path}").status_code
            for path in ("models", "ads/uploaded", "ads/ad1")
        ]
        for name, key in released.keys.items()
    }
    assert reached == {
        "admin": [200, 200, 200],
        "score": [200, 403, 403],
        "acme": [403, 200, 404],
        "revoked": [401, 401, 401],
    }
    again = put(server, "again", shop_world().ads[3].picture())
    assert again["visual_ids"] == released.stored["/v1/ads/ad3"]["visual_ids"]

    assert released.run("models", "rollback") == {"model": released.previous}
    eventually(lambda: server.score([])["model"] == released.previous, 30)
    assert rates(server, released.spec) == same(released.rates[released.previous])
    assert released.rates[released.previous] != same(released.rates[released.live])
    assert {path: path.read_bytes() for path in bundles} == bundles


def test_every_impression_is_built_and_a_warm_start_continues_from_the_live_model(released, start):
    logs = released.folder / "logs"
    assert pq.read_table(logs).num_rows == len(released.impressions) / 2
    counts = released.run("events", "build", "--out", logs, "--window", "0s")
    assert (counts["rows"], counts["unrecorded"]) == (len(released.impressions), 0)
    rows = pq.read_table(logs).to_pylist()
    built = {(row["request_id"], row["ad_id"]): (row["served_pctr"], row["click"]) for row in rows}
    assert built == released.impressions
    online = next(model["online"] for model in released.run("models", "list") if model["live"])
    assert (online["impressions"], online["ctr"]) == (len(built), np.mean([row["click"] for row in rows]))
    workspace = Workspace(Settings(workspace=released.folder, **released.settings))
    assert workspace.users.erasures().until("erased") == np.inf
    assert content_hash("erased") not in workspace.users.changed(-1)
    workspace.database.engine.dispose()

    def absent_users_rates():
        answers = [server.score([f"ad{ad}" for ad in range(10, 60)], f"u{user}") for user in range(2, 10)]
        by_ad = [sorted((result["ad_id"], result["pctr"]) for result in each["results"]) for each in answers]
        logits = np.log([[pctr / (1 - pctr) for _, pctr in pairs] for pairs in by_ad])
        return (logits - logits.mean(0)).ravel()  # what is particular to each user

    server = start()
    before = absent_users_rates()
    settings = [f"--set=data.log={logs}", "--set=train.forget_after_days=36500"]
    trained = released.run("train", released.spec, "--warm-start", *settings)
    assert (trained["promoted"], trained["refusals"]) == (True, [])
    assert released.run("models", "list")[0]["parent"] == released.live
    eventually(lambda: server.score([])["model"] == trained["model"], 30)
    assert np.corrcoef(before, absent_users_rates())[0, 1] > 0.8


def test_a_released_scorer_keeps_serving_and_says_why_it_cannot_load_todays_model(released, release, start):
    server, briefly = start(**release), ["--set=train.epochs=1", "--set=codebook.seed=1"]
    with repeatedly(lambda: server.score(["ad1"])) as answers:
        trained = released.run("train", released.spec, *briefly)
        eventually(
            lambda: server.metric("model_load_failed", model=trained["model"], reason="newer_format"), 30
        )
    assert "upgrade Sightrank" in server.log
    # The database is migrated by now, and the events that it still takes are joined too.
    event = {"type": "impression", "request_id": answers[0]["request_id"], "ad_id": "ad1"}
    accepted(lambda: server.http.post("/v1/events", json={"events": [event]}))
    counts = released.run("events", "build", "--out", released.folder / "logs", "--window", "0s")
    assert counts["rows"] == len(released.impressions) + 1
    assert {answer["model"] for answer in answers} == {released.live}
    # Its uploads are still encoded for the model that the upgraded scorers serve.
    assert put(server, "meanwhile", shop_world().add_ad().picture())["codebook"] == trained["codebook"]


def test_each_released_model_explains_its_scores(released):
    workspace = Workspace(Settings(workspace=released.folder, role="score", **released.settings))
    request = request_for(read_rows(released.spec.with_name("clicks.csv"))[-1]) | {"positions": [2]}
    for model in released.rates:
        promote(workspace, model)
        assert_explains(Service(workspace), msgspec.convert(request, ScoreRequest))
    workspace.database.engine.dispose()


def test_each_released_checkpoint_loads_as_the_model_that_was_served(released, tmp_path):
    workspace = Workspace(Settings(workspace=released.folder, **released.settings))
    rows = read_rows(released.spec.with_name("clicks.csv"))[::200]
    spec = load_spec(released.spec, [f"data.log={write_rows(tmp_path / 'log.csv', rows * 2)}"])
    with load_training_data(workspace, spec) as data:
        for model, served in released.rates.items():
            learner = load_learner(workspace, model_card(workspace, model))
            adopt_creatives(learner.layout.vocabularies["ad_id"], data.dataset.ads)
            ours = predictions(learner, data.trainer(learner.spec), data.rows).pctr
            expected = {number: pctr for (number, _), pctr in served.items() if number < len(rows)}
            assert {number: ours[number] for number in expected} == pytest.approx(expected, abs=1e-5)
            assert {name.partition("/")[2] for name in learner.optimizer_state} <= {*learner.state_dict()}
    workspace.database.engine.dispose()

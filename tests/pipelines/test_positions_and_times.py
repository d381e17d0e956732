"""A simulated page of three slots, on which better ads get better slots, evenings click more and ads tire."""

import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from sightrank.api import Candidate, ScoreRequest
from sightrank.arrays import sigmoid
from sightrank.client import Client
from sightrank.clock import DAY, HOUR
from sightrank.errors import Invalid
from sightrank.registry.positions import PositionEffects
from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.build_log import build_log
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.list_models import list_models
from sightrank_pipelines.predict import predict
from sightrank_pipelines.train import train
from sightrank_service.service import Service
from tests.support.explanations import assert_explains
from tests.support.processes import Server
from tests.support.shop import read_rows
from tests.support.simulation import clicked, impressions, scored_by, spec_for, trainer_for, training_data_for

ROWS, ADS, SLOTS = 90_000, 300, np.array([0.7, 0, -0.6])
RANDOM = np.random.default_rng(5)
START = (time.time() // DAY - 14) * DAY
APPEAL, LAUNCHED = RANDOM.normal(0, 0.6, ADS), START + RANDOM.uniform(-10, 14, ADS) * DAY


def truth(ad, slot, moment):
    is_evening, is_fresh = moment % DAY >= 18 * HOUR, moment - LAUNCHED[ad] < 2 * DAY
    return sigmoid(-2.2 + APPEAL[ad] + SLOTS[slot - 1] + 0.6 * is_evening + 0.8 * is_fresh)


def page_views(rows=ROWS):
    moment = START + np.arange(rows // 3) * 14 * DAY / (rows // 3)
    running = np.sort(LAUNCHED).searchsorted(moment)[:, None]
    ads = LAUNCHED.argsort()[(RANDOM.random((rows // 3, 3)) * running).astype(int)]
    ad = np.take_along_axis(ads, (RANDOM.normal(0, 0.4, ads.shape) - APPEAL[ads]).argsort(1), 1).ravel()
    log = {
        "ad": ad,
        "slot": np.tile([1, 2, 3], rows // 3),
        "time": moment.repeat(3),
        "launched": LAUNCHED[ad],
    }
    return clicked(impressions(rows) | log, truth(ad, log["slot"], log["time"]))


LOG = page_views()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    features = {"time": {"side": "request", "type": "time"}, "launched": {"side": "ad", "type": "time"}}
    spec = spec_for(folder, LOG, {"position": "slot"}, features=features, train={})
    train(workspace := Workspace(Settings(workspace=folder / "workspace")), spec, False, True)
    predict(workspace, spec.data.log, folder / "out.csv", None)
    rows = read_rows(folder / "out.csv")
    return (
        workspace,
        spec,
        {name: np.array([float(row[name]) for row in rows]) for name in ("pctr", "pctr_at_position")},
    )


def test_a_log_too_large_to_fit_twice_gives_each_slot_its_own_effect(tmp_path):
    log = page_views(900_000)
    with training_data_for(tmp_path, log, {"position": "slot"}, features={}, train={}) as data:
        trainer = trainer_for(data)
        learner, _ = trainer.final(trainer.trial(data.rows), data.rows)
    effects = np.array([*learner.position_effects().values()])
    assert effects - effects[1] == pytest.approx(SLOTS, abs=0.06)


def test_each_slot_is_priced_as_if_any_ad_were_put_there(trained):
    ads, moment = np.flatnonzero(LAUNCHED < START + 9 * DAY), START + 13.5 * DAY
    results = scored_by(trained[0], ads, features={"time": moment}, positions=[3, 1, 2, 40])
    pctr_at = np.array([result.pctr_at for result in results])
    expected = [truth(ads, np.array(slot), moment).mean() for slot in (3, 1, 2, 3)]
    assert pctr_at.mean(0) == pytest.approx(expected, rel=0.08)
    assert all(at[0] < result.pctr < at[1] for at, result in zip(pctr_at, results, strict=True))


def test_an_explanation_has_the_ads_age_and_the_slot(trained):
    ad = int(np.flatnonzero(LAUNCHED < START + 9 * DAY)[0])
    request = ScoreRequest([Candidate(ad, 1)], features={"time": float(LAUNCHED[ad] + HOUR)}, positions=[1])
    effects = assert_explains(Service(trained[0]), request)[str(ad)]
    assert effects["position"] > 0.1
    assert effects["launched"] != 0


def test_files_are_scored_and_measured_at_their_logged_positions(trained):
    workspace, spec, predicted = trained
    for slot in (1, 2, 3):
        there = LOG["slot"] == slot
        assert predicted["pctr_at_position"][there].mean() == pytest.approx(
            LOG["truth"][there].mean(), rel=0.05
        )
    at_position = predicted["pctr_at_position"]
    loss = -np.log(np.where(LOG["click"], at_position, 1 - at_position)).mean()
    assert evaluate(workspace, spec.data.log, None, None)["all"]["logloss"] == pytest.approx(loss, rel=1e-5)
    assert predicted["pctr"].mean() == pytest.approx(at_position.mean(), rel=0.01)


def test_the_hour_and_the_ads_age_are_learnt(trained):
    age, is_evening = LOG["time"] - LOG["launched"], LOG["time"] % DAY >= 18 * HOUR
    for part in (is_evening, ~is_evening, age < DAY, age > 4 * DAY):
        assert trained[2]["pctr_at_position"][part].mean() == pytest.approx(
            LOG["truth"][part].mean(), rel=0.06
        )


def test_a_request_is_scored_as_its_row_is_and_its_time_defaults_to_now(trained):
    workspace, _, predicted = trained
    ad, user, moment = LOG["ad"][-1], str(LOG["user"][-1]), float(LOG["time"][-1])

    def served(**features):
        return scored_by(workspace, [ad], user_id=user, features=features)[0].pctr

    in_words = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
    for written in (moment, 1_000 * moment, str(moment), in_words):
        assert served(time=written) == pytest.approx(predicted["pctr"][-1], abs=1e-6)
    before, by_default, after = served(time=time.time()), served(), served(time=time.time())
    assert min(abs(by_default - before), abs(by_default - after)) < 1e-4


def test_built_logs_and_live_calibration_use_the_logged_position(trained, tmp_path):
    workspace, ad = trained[0], str(LOG["ad"][-1])
    server = Server(workspace.folder, key := workspace.keys.create("admin")[1]).wait()
    try:
        with Client(server.url, key) as client:
            answer = client.score([Candidate(ad, 1)], positions=[1])
        event = {"request_id": answer.request_id, "ad_id": ad, "position": 1, "time": time.time()}
        events = [event | {"type": kind} for kind in ("impression", "click")]
        server.http.post("/v1/events", json={"events": events}).raise_for_status()
    finally:
        server.stop()
    build_log(workspace, tmp_path / "log", 0)
    [row], [result] = pq.read_table(tmp_path / "log").to_pylist(), answer.results
    assert result.pctr_at[0] > 1.2 * result.pctr
    assert (row["served_pctr"], row["served_pctr_at_position"]) == (result.pctr, result.pctr_at[0])
    assert list_models(workspace)[0]["online"]["calibration"] == pytest.approx(result.pctr_at[0])
    predict(workspace, str(tmp_path / "log"), tmp_path / "out.csv", None)
    assert float(read_rows(tmp_path / "out.csv")[0]["pctr_at_position"]) == pytest.approx(
        result.pctr_at[0], abs=1e-4
    )


@pytest.mark.parametrize("written", ["46339.41", "2026", "13/11/2026"])
def test_what_is_no_moment_is_refused_in_a_request_and_in_a_file(trained, tmp_path, written):
    with pytest.raises(Invalid, match=r"features\.time: expected an ISO time"):
        scored_by(trained[0], [1], features={"time": written})
    (log := tmp_path / "log.csv").write_text(f"user,ad,time\n1,1,\n1,1,{written}\n")
    with pytest.raises(Invalid, match=r"1 bad row: .* line 3: time is"):
        predict(trained[0], str(log), tmp_path / "out.csv", None)


def test_an_unseen_position_takes_the_nearest_seen_one():
    effects = PositionEffects({1: 0.5, 2: 0.1, 7: -0.4})
    assert effects.at(np.array([0, 1, 4, 5, 99, np.nan])).tolist() == [0.5, 0.5, 0.1, -0.4, -0.4, 0]
    assert PositionEffects({}).moved(np.array([0.2]), np.array([3])) == pytest.approx(0.2)

"""Several simulated days through the real service, with new ads each day and drifting tastes."""

import json
from contextlib import contextmanager
from dataclasses import replace
from threading import Event, Thread

import pytest

from sightrank.registry.model_card import model_card
from sightrank.registry.promotion import promote
from sightrank.spec import load_spec
from sightrank_cli.demo.world import DEVICES
from sightrank_pipelines.build_log import build_log
from sightrank_pipelines.codebook import train_new_codebook
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.train import train
from sightrank_pipelines.training_data import load_training_data
from tests.support.loop import Loop
from tests.support.processes import eventually, run, run_json
from tests.support.shop import read_rows, shop_world, write_rows

DAY = 86_400
SLOTS = 8


class Market:
    def __init__(self, shop, server, folder, clock):
        self.shop, self.server, self.folder = shop, server, folder
        self.world, self.clock = shop_world(), clock
        self.log = folder / "log"

    def play(self, requests=500, clicks=True):
        """Uploads new ads, shifts tastes, serves a day's requests and builds the log."""
        world, random = self.world, self.world.random
        world.colour_tastes += random.normal(0, 0.5, world.colour_tastes.shape)
        for ad in (world.add_ad() for _ in range(8)):
            assert self.server.upload(
                ad.ad_id, ad.picture(), {"topic": ad.topic, "slogan": ad.topic}
            ).is_success
        events, self.morning = [], self.clock.now()
        for number in range(requests):
            user, device = random.integers(len(world.users)), random.integers(2)
            ads = random.choice(len(world.ads), SLOTS, replace=False)
            clicked = random.random(SLOTS) < world.click_rates(user, ads, device)
            offers = [
                {"ad_id": f"ad{ad}", "bid": 1, "features": {"match": random.normal(click / 2)}}
                for ad, click in zip(ads, clicked, strict=True)
            ]
            answer = self.server.score(
                [], f"u{user}", features={"device": DEVICES[device]}, candidates=offers
            )
            shown = {
                "request_id": answer["request_id"],
                "time": self.morning + DAY * number / requests,
            }
            for position, (ad, click) in enumerate(zip(ads, clicked, strict=True)):
                events.append(shown | {"type": "impression", "ad_id": f"ad{ad}", "position": position})
                if click and clicks:
                    events.append(shown | {"type": "click", "ad_id": f"ad{ad}", "charge": 0.5})
        self.clock.advance(DAY)
        assert self.server.http.post("/v1/events", json={"events": events}).is_success
        self.clock.advance(1_800)
        build_log(self.shop.workspace(), self.log, 1_800)

    def retrain(self, promote=True):
        return train(
            self.shop.workspace(), load_spec(self.shop.spec, [f"data.log={self.log}"]), True, promote
        )

    def serves(self, *models):
        eventually(
            lambda: {self.server.score(["ad1"], f"u{user}")["model"] for user in range(40)} == set(models), 20
        )


@contextmanager
def steady_traffic(server, key):
    statuses, stop = [], Event()

    def call():
        with server.client(key) as http:
            while not stop.wait(0.05):
                statuses.append(
                    http.post("/v1/score", json={"candidates": [{"ad_id": "ad1", "bid": 1}]}).status_code
                )

    (thread := Thread(target=call)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert set(statuses) == {200}


def test_the_loop_learns_refuses_a_broken_day_and_changes_models_without_a_failed_request(
    shop, clock, serve, tmp_path
):
    server = serve(shop)
    market = Market(shop, server, tmp_path, clock)
    with steady_traffic(server, shop.key):
        market.play()
        first = market.retrain()
        assert (first.refusals, first.promoted) == ([], True)
        market.serves(first.model)

        market.play(clicks=False)
        refused = run(
            shop.folder,
            "train",
            shop.spec,
            "--warm-start",
            "--set",
            f"data.log={market.log}",
            "--json",
            check=False,
        )
        assert refused.returncode and "click rate looks broken" in refused.stderr
        assert not json.loads(refused.stdout)["promoted"]
        market.serves(first.model)

        market.play()
        codebook = train_new_codebook(shop.workspace(), load_spec(shop.spec)).id
        assert run_json(shop.folder, "codebook", "encode") == {"codebook": codebook}
        second = market.retrain(promote=False)
        assert (second.refusals, second.codebook) == ([], codebook)
        assert model_card(shop.workspace(), second.model).details.training.rows < 1.2 * 500 * SLOTS
        run(shop.folder, "models", "promote", second.model, "--share", "0.5")
        market.serves(first.model, second.model)

        market.play(requests=250)
        listed = {model["id"]: model for model in run_json(shop.folder, "models", "list")}
        assert listed[second.model]["state"] == "canary" and listed[second.model]["online"]["ctr"] > 0.05
        run(shop.folder, "models", "promote", second.model)
        market.serves(second.model)
        late = market.world.add_ad()
        assert server.upload(late.ad_id, late.picture()).json()["codebook"] == codebook

        assert run_json(shop.folder, "models", "rollback") == {"model": first.model}
        market.serves(first.model)
        record = server.http.get(f"/v1/ads/{late.ad_id}").json()
        assert record["codebook"] == first.codebook != codebook

    rows = {}
    for model in (shop.live, first.model, second.model):
        run(shop.folder, "predict", market.log, "--out", tmp_path / "out.csv", "--model", model)
        rows[model] = read_rows(tmp_path / "out.csv")
        served = [row for row in rows[model] if row["model"] == model]
        assert len(served) > 500
        assert [float(row["pctr"]) for row in served] == pytest.approx(
            [float(row["model_pctr"]) for row in served], abs=1e-5
        )

    last_day = write_rows(
        tmp_path / "last.csv", [row for row in rows[shop.live] if float(row["time"]) >= market.morning]
    )
    frozen, retrained = (
        evaluate(shop.workspace(), str(last_day), model, None)["all"] for model in (shop.live, second.model)
    )
    assert retrained["logloss"] < frozen["logloss"] and retrained["auc"] > frozen["auc"]


@pytest.mark.parametrize("named_time", [True, False])
def test_a_retraining_reads_only_the_built_files_that_are_new(shop, clock, tmp_path, named_time):
    if not named_time:
        text = shop.spec.read_text().replace('time = "time"\n', "")
        shop = replace(shop, spec=shop.spec.with_name(f"{tmp_path.name}.toml"))
        shop.spec.write_text(text)
        train(shop.workspace(), load_spec(shop.spec, ["train.epochs=1"]), False, True)
    loop = Loop(shop, clock, live_correction=False)
    spec, read = load_spec(shop.spec, [f"data.log={loop.log}"]), []
    rates = {f"ad{number}": 0.05 + number / 100 for number in range(20)}
    for _ in range(3):
        for _ in range(4):
            loop.play(rates, 40)
            loop.step(DAY / 4)
        loop.build()
        with load_training_data(loop.workspace, spec, model_card(loop.workspace)) as data:
            read.append(data.dataset.rows)
        promote(loop.workspace, train(loop.workspace, spec, True, False).model)
    # The file that the gate's rows came from is read again.
    assert read == [3_200, 4_000, 4_000]
    card = model_card(loop.workspace)
    assert card.details.training.rows < 3_600
    assert "u1" in card.vocabularies(loop.workspace.bundles.open(card.id))["user_id"].rows or named_time

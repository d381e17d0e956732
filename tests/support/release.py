"""The released commit, and a workspace that it wrote. Only its command line and HTTP API are used."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sightrank_cli.demo.world import DEVICES
from tests.support.processes import Server, program, run, run_json
from tests.support.shop import read_rows, request_for, shop_world
from tests.support.traffic import ROOT, accepted, put

RELEASE = "bff1602"
USM = ["--set=model.kind=wide_deep_usm", "--set=train.epochs=3", "--set=train.batch_size=256"]
ADS = ["uploaded", "replaced", "deleted", "ad5", "ad6", "never seen"]
REQUESTS, SHOWN = 150, 8


def check_out_release(folder):
    """Returns the environment in which Python imports the release instead of today's code."""
    archive = subprocess.check_output([program("git"), "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    packages = [str(folder / name) for name in ("core", "training", "export", "service", "cli")]
    variables = {"PYTHONPATH": os.pathsep.join(packages)}
    where = [sys.executable, "-c", "import sightrank; print(sightrank.__file__)"]
    assert subprocess.check_output(where, env=os.environ | variables, text=True).startswith(str(folder))
    return variables


def rates(server, spec):
    """pCTRs for requests that use every feature, a stored profile, and every state of an ad."""
    bodies = [request_for(row) for row in read_rows(spec.with_name("clicks.csv"))[::200]]
    for ad_ids in (ADS, ADS + [f"ad{number}" for number in range(10, 60)]):
        bodies.append({"user_id": "u1", "candidates": [{"ad_id": ad_id, "bid": 1} for ad_id in ad_ids]})
    answers = [server.http.post("/v1/score", json=body).json() for body in bodies]
    return {
        (number, result["ad_id"]): result["pctr"]
        for number, answer in enumerate(answers)
        for result in answer["results"]
    }


def stored(server):
    """Everything that the API can read back."""
    paths = [f"/v1/ads/{ad_id}" for ad_id in (*ADS, *(ad.ad_id for ad in shop_world().ads))]
    responses = {path: server.http.get(path) for path in (*paths, "/v1/users/u1", "/v1/users/erased")}
    return {
        path: found.json() if found.is_success else found.status_code for path, found in responses.items()
    }


@dataclass
class ReleasedWorkspace:
    """Has a live model of the default kind and a previous USM, and remembers what the release answered."""

    spec: Path
    folder: Path
    settings: dict
    keys: dict = field(default_factory=dict)
    rates: dict = field(default_factory=dict)
    impressions: dict = field(default_factory=dict)
    """The served pCTR and the label, by request and ad."""
    stored: dict | None = None
    live: str = ""
    previous: str = ""

    def run(self, *arguments, **settings):
        return run_json(self.folder, *arguments, **(self.settings | settings))

    def server(self, **settings):
        patient = {"profile_deadline_ms": 5_000}
        return Server(self.folder, self.keys["admin"], **(patient | self.settings | settings)).wait()

    def copy(self, folder, **settings):
        return replace(self, folder=shutil.copytree(self.folder, folder), settings=self.settings | settings)

    def write(self, release):
        for name, scope in (("admin", "admin"), ("score", "score"), ("revoked", "admin")):
            self.keys[name] = self.run("keys", "create", "--scope", scope, **release)["key"]
        self.keys["acme"] = self.run("keys", "create", "--scope=upload", "--advertiser=acme", **release)[
            "key"
        ]
        run(self.folder, "keys", "revoke", self.keys["revoked"], **self.settings, **release)
        self.previous = self.run("train", self.spec, *USM, **release)["model"]
        self.live = self.run("train", self.spec, **release)["model"]

        server = self.server(**release)
        try:
            self._change_ads_and_users(server)
            self._serve_traffic(server)
            self.run("events", "build", "--out", self.folder / "logs", "--window", "0s", **release)
            self._serve_traffic(server)  # these are recorded, and left for today's code to build
            self.rates[self.live], self.stored = rates(server, self.spec), stored(server)
        finally:
            server.stop()
        for model in (self.previous, self.live):
            self.run("models", "promote", model, **release)
            if model not in self.rates:
                server = self.server(**release)
                try:
                    self.rates[model] = rates(server, self.spec)
                finally:
                    server.stop()
        return self

    def _change_ads_and_users(self, server):
        world, features = shop_world(), {"topic": "food", "price": 7, "labels": ["new"], "slogan": "red sale"}
        acme = server.client(self.keys["acme"])
        accepted(lambda: server.upload("uploaded", world.add_ad().picture(), features, acme))
        for ad_id in ("replaced", "replaced", "deleted"):
            put(server, ad_id, world.add_ad().picture(), title="best café")
        for path in ("/v1/ads/deleted", "/v1/ads/ad6", "/v1/users/erased"):
            accepted(lambda path=path: server.http.delete(path))
        profile = {"features": {"age": 33, "device": "phone", "clicked_ads": ["uploaded", "ad2"]}}
        accepted(lambda: server.http.put("/v1/users/u1", json=profile))

    def _serve_traffic(self, server):
        """Only users from `u10` appear, so that the first ten show what a warm start keeps."""
        world, events = shop_world(), []
        random = np.random.default_rng(len(self.impressions))
        for _ in range(REQUESTS):
            user, device = random.integers(10, len(world.users)), random.integers(len(DEVICES))
            ads = random.choice(range(10, len(world.ads)), SHOWN, replace=False)
            clicked = random.random(SHOWN) < world.click_rates(user, ads, device)
            answer = server.score([f"ad{ad}" for ad in ads], f"u{user}", features={"device": DEVICES[device]})
            served = {result["ad_id"]: result["pctr"] for result in answer["results"]}
            for ad, click in zip(ads, clicked.tolist(), strict=True):
                event = {"request_id": answer["request_id"], "ad_id": f"ad{ad}", "time": time.time()}
                events += [event | {"type": kind} for kind in ("impression", "click")[: 1 + click]]
                self.impressions[answer["request_id"], f"ad{ad}"] = (served[f"ad{ad}"], int(click))
        accepted(lambda: server.http.post("/v1/events", content=json.dumps({"events": events})))

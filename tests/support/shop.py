"""A small simulated shop with a feature of every type on every side, trained once for the whole run."""

import csv
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_cli.demo.world import SPEC, World

FEATURES = """\
age = { side = "request", type = "number" }
interests = { side = "request", type = "tags", max_length = 3 }
query = { side = "request", type = "words" }
clicked_ads = { side = "request", type = "ads", max_length = 5 }
price = { side = "ad", type = "number" }
labels = { side = "ad", type = "tags" }
title = { side = "ad", type = "words" }
slogan = { side = "ad", type = "sentence" }
match = { side = "candidate", type = "number" }
slot = { side = "candidate", type = "category" }
keywords = { side = "candidate", type = "tags" }
snippet = { side = "candidate", type = "words" }
"""
REQUEST_FEATURES = ("device", "age", "interests", "query", "clicked_ads")
CANDIDATE_FEATURES = ("match", "slot", "keywords", "snippet")
WORDS = ["cheap", "fast", "new", "東京", "best", "café"]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def shop_world():
    return World(ads=120, users=40, seed=1)


def write_shop(folder, backbones, rows=12_000):
    """Writes the shop's files and returns its spec's path."""
    world, random = shop_world(), np.random.default_rng(1)
    spec = world.write(folder, rows)

    def some(separator, most=4):
        return separator.join(random.choice(WORDS, random.integers(most + 1)))

    ads = read_rows(folder / "ads.csv")
    for ad in ads:
        ad |= {
            "price": random.integers(1, 90),
            "labels": some("|"),
            "title": some(" "),
            "slogan": ad["topic"],
        }
    write_rows(folder / "ads.csv", ads)
    log, clicked = read_rows(folder / "clicks.csv"), {}
    for row in log:
        history = clicked.setdefault(row["user_id"], [])
        row |= {"age": random.choice(["", "23", "41.5"]), "interests": some("|", 5), "query": some(" ")}
        row |= {
            "clicked_ads": "|".join(history[-7:]),
            "match": round(random.normal(int(row["click"]) / 2), 3),
        }
        row |= {"slot": random.choice(["top", "side", ""]), "keywords": some("|"), "snippet": some(" ")}
        history += [row["ad_id"]] * int(row["click"])
    write_rows(folder / "clicks.csv", log)
    image_model, text_model = backbones
    spec.write_text(
        f'{SPEC}{FEATURES}\n[codebook]\nimage_model = "{image_model}"\ntext_model = "{text_model}"\n'
    )
    return spec


@dataclass(frozen=True)
class Shop:
    """`live` is the default kind, and `other` a stored USM. Ads are `ad0`…`ad119`, and users `u0`…`u39`."""

    spec: Path
    folder: Path
    key: str
    live: str
    other: str

    @classmethod
    def train(cls, root, backbones):
        from sightrank_pipelines.train import train

        spec, workspace = (
            write_shop(root / "data", backbones),
            Workspace(Settings(workspace=root / "workspace")),
        )
        live = train(workspace, load_spec(spec), warm_start=False, promote=True)
        usm = load_spec(spec, ["model.kind=wide_deep_usm", "train.epochs=3", "train.batch_size=256"])
        other = train(workspace, usm, warm_start=False, promote=False)
        key = workspace.keys.create("admin")[1]
        workspace.database.engine.dispose()
        return cls(spec, workspace.folder, key, live.model, other.model)

    def copy(self, folder):
        shutil.copytree(self.folder, folder)
        return replace(self, folder=folder)

    def workspace(self, **settings):
        return Workspace(Settings(workspace=self.folder, **settings))


def request_for(row):
    """The scoring request that a row of the shop's log stands for."""
    candidate = {
        "ad_id": row["ad_id"],
        "bid": 1,
        "features": {name: row[name] for name in CANDIDATE_FEATURES},
    }
    return {
        "user_id": row["user_id"],
        "features": {name: row[name] for name in REQUEST_FEATURES},
        "candidates": [candidate],
    }

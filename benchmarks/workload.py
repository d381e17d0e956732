"""Seeded, simulated data, and the models trained on it."""

import gc
import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from tests.support.processes import run

ADS, USERS, TAGS, TAGS_EACH = 100_000, 20_000, 5_000, 10
REQUEST_FIELDS = ["user_tags", "user_interests", "user_topics"]
AD_FIELDS = ["ad_tags", "ad_words"]
KINDS = {"usm": ["model.kind=wide_deep_usm", "model.embedding_dim=100"], "default": []}

# The shape of a display-ad log: 22 categorical fields, two with about 190,000 values in a million rows.
CARDINALITIES = {"user_id": 1_500_000, "device_ip": 1_500_000, "ad_id": 2_600}
CARDINALITIES |= {
    f"c{n}": size for n, size in enumerate([24, 7, 7, 4700, 7700, 26, 8500, 550, 36, 8200, 5, 4])
}
CARDINALITIES |= {f"c{n + 12}": size for n, size in enumerate([8, 9, 430, 4, 68, 170, 60])}


def named(prefix, numbers):
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def tag_lists(random, rows):
    return pc.binary_join_element_wise(
        *(named("t", random.integers(TAGS, size=rows)) for _ in range(TAGS_EACH)), "|"
    )


def write_csv(path, parts):
    with path.open("wb") as file:
        for number, part in enumerate(parts):
            options = pyarrow.csv.WriteOptions(include_header=number == 0, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(part), file, options)
    return path


def write_ads(path, first, count):
    random = np.random.default_rng(first)
    ads = {"ad_id": named("ad", np.arange(first, first + count))} | {
        name: tag_lists(random, count) for name in AD_FIELDS
    }
    return write_csv(path, [ads])


def write_tag_log(path, rows):
    random = np.random.default_rng(1)
    log = {"click": (random.random(rows) < 0.1).astype(int), "ad_id": named("ad", np.arange(rows) % ADS)}
    log["user_id"] = named("u", random.integers(USERS, size=rows))
    return write_csv(path, [log | {name: tag_lists(random, rows) for name in REQUEST_FIELDS}])


def write_categorical_log(path, millions):
    """Every million has the same values, shuffled by column, so a longer log has the same vocabulary."""
    random, rows = np.random.default_rng(2), 1_000_000
    values, effects = {}, {}
    for name, size in CARDINALITIES.items():
        weights = np.arange(1, size + 1) ** -1.05
        values[name] = random.choice(size, rows, p=weights / weights.sum())
        effects[name] = random.normal(0, 0.25, size)

    def million():
        drawn = {name: random.permutation(column) for name, column in values.items()}
        logits = sum(effects[name][column] for name, column in drawn.items()) - 1.8
        clicks = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)
        return {"click": clicks} | {
            name: named("v", column * 7919 % 9_999_991) for name, column in drawn.items()
        }

    return write_csv(path, (million() for _ in range(millions)))


def write_spec(path, log, features, ads=None, **columns):
    data = {"log": str(log), "label": "click", "ad_id": "ad_id", "user_id": "user_id"} | (
        {"ads": str(ads)} if ads else {}
    )
    lines = ["[data]", *(f"{key} = {json.dumps(value)}" for key, value in (data | columns).items() if value)]
    lines.append("[features]")
    lines += [f'{name} = {{ side = "{side}", type = "{kind}" }}' for name, (side, kind) in features.items()]
    path.write_text("\n".join(lines))
    return path


def bodies(candidates, ads=ADS, count=1_024):
    random = np.random.default_rng(candidates)

    def body():
        features = {
            name: [f"t{tag}" for tag in random.integers(TAGS, size=TAGS_EACH)] for name in REQUEST_FIELDS
        }
        chosen = zip(
            random.integers(ads, size=candidates), random.uniform(0.05, 2, candidates).round(2), strict=True
        )
        offers = [{"ad_id": f"ad{ad}", "bid": bid} for ad, bid in chosen]
        request = {"user_id": f"u{random.integers(USERS)}", "features": features, "candidates": offers}
        return json.dumps(request, separators=(",", ":")).encode()

    return [body() for _ in range(count)]


@dataclass(frozen=True)
class Deployment:
    folder: Path
    key: str

    @classmethod
    def of(cls, folder):
        return cls(folder, Workspace(Settings(workspace=folder)).keys.create("admin")[1])

    def workspace(self, **settings):
        return Workspace(Settings(workspace=self.folder, **settings))

    def copy(self, name):
        gc.collect()  # closes the database now, and not halfway through the copy
        shutil.rmtree(folder := self.folder.with_name(name), ignore_errors=True)
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("requests", "peers"))
        return Deployment(folder, self.key)


class Workloads:
    """Makes each thing when it is first asked for, unless the folder already has it."""

    def __init__(self, folder):
        self.folder = folder.absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.deployment = cache(self._deployment)

    def file(self, name, write, *arguments):
        path = self.folder / name
        return path if path.exists() else write(path, *arguments)

    def tag_spec(self):
        features = dict.fromkeys(REQUEST_FIELDS, ("request", "tags")) | dict.fromkeys(
            AD_FIELDS, ("ad", "tags")
        )
        log, ads = self.file("tags.csv", write_tag_log, ADS), self.file("ads.csv", write_ads, 0, ADS)
        return write_spec(self.folder / "tags.toml", log, features, ads)

    def categorical_spec(self, millions):
        log = self.file(f"categorical-{millions}.csv", write_categorical_log, millions)
        features = {
            name: ("request", "category") for name in CARDINALITIES if name not in ("user_id", "ad_id")
        }
        return write_spec(self.folder / f"categorical-{millions}.toml", log, features)

    def _deployment(self, name):
        """`usm` and `default` on the scoring workload, `categorical` on the training one, or `pictures`."""
        folder = self.folder / name
        if not folder.exists():
            if name == "pictures":
                run(folder, "demo")
            else:
                spec = self.tag_spec() if name in KINDS else self.categorical_spec(1)
                settings = [*KINDS.get(name, []), "train.epochs=1", "train.batch_size=4096"]
                run(folder, "train", spec, *(f"--set={setting}" for setting in settings))
        return Deployment.of(folder)

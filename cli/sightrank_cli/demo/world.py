"""A simulated world: ads drawn as coloured shapes, and users with tastes in colour and shape."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sightrank.arrays import Array, sigmoid

COLOURS = {
    "red": (215, 40, 40),
    "orange": (245, 150, 30),
    "green": (40, 160, 70),
    "blue": (40, 90, 215),
    "purple": (140, 60, 190),
    "black": (30, 30, 30),
}
SHAPES = {"triangle": 3, "square": 4, "circle": 48}
TOPICS = ("travel", "food", "games", "sport")
DEVICES = ("phone", "desktop")

SPEC = """\
[data]
log = "clicks.csv"
ads = "ads.csv"
label = "click"
time = "time"
user_id = "user_id"
ad_id = "ad_id"
image = "image"
description = "description"

[features]
device = { side = "request", type = "category" }
topic = { side = "ad", type = "category" }
"""


@dataclass(frozen=True)
class DrawnAd:
    ad_id: str
    colour: str
    shape: str
    topic: str
    quality: float
    seed: int

    @property
    def description(self) -> str:
        return f"{self.colour.capitalize()} {self.shape}"

    def picture(self) -> bytes:
        random = np.random.default_rng(self.seed)
        image = Image.new("RGB", (300, 250), tuple(random.integers(225, 256, 3).tolist()))
        x, y, radius = (int(random.integers(*span)) for span in ((120, 180), (110, 140), (75, 105)))
        colour = tuple(np.clip(COLOURS[self.colour] + random.integers(-15, 16, 3), 0, 255).tolist())
        angle = int(random.integers(-20, 20))
        ImageDraw.Draw(image).regular_polygon((x, y, radius), SHAPES[self.shape], angle, colour)
        image.save(content := io.BytesIO(), "PNG")
        return content.getvalue()


class World:
    """No feature names an ad's colour or shape, so only its picture can tell a new ad's appeal."""

    def __init__(self, ads: int = 400, users: int = 200, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.ads: list[DrawnAd] = []
        for _ in range(ads):
            self.add_ad()
        self.users = [f"u{number}" for number in range(users)]
        self.colour_tastes = self.random.normal(0, 0.9, (users, len(COLOURS)))
        self.shape_tastes = self.random.normal(0, 0.5, (users, len(SHAPES)))

    def add_ad(self, colour: str | None = None) -> DrawnAd:
        drawn, shape, topic = (str(self.random.choice(list(each))) for each in (COLOURS, SHAPES, TOPICS))
        seed = int(self.random.integers(2**32))
        quality = self.random.normal(0, 0.3)
        self.ads.append(DrawnAd(f"ad{len(self.ads)}", colour or drawn, shape, topic, quality, seed))
        return self.ads[-1]

    def click_rates(self, users: Array, ads: Array, devices: Array) -> Array:
        colours = np.array([list(COLOURS).index(ad.colour) for ad in self.ads])[ads]
        shapes = np.array([list(SHAPES).index(ad.shape) for ad in self.ads])[ads]
        appeal = np.array([ad.quality + 0.2 * TOPICS.index(ad.topic) for ad in self.ads])[ads]
        taste = self.colour_tastes[users, colours] + self.shape_tastes[users, shapes]
        return sigmoid(taste + appeal - 0.4 * devices - 2)

    def write(self, folder: Path, rows: int = 60_000, old_pctr: bool = False) -> Path:
        """Writes the pictures, the catalogue, a week's log and a spec, and returns the spec's path.

        `old_pctr` adds the predictions of a model that knows each ad's click rate, but no user's taste.
        """
        (folder / "pictures").mkdir(parents=True, exist_ok=True)
        with (folder / "ads.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["ad_id", "image", "description", "topic"])
            for ad in self.ads:
                (folder / "pictures" / f"{ad.ad_id}.png").write_bytes(ad.picture())
                writer.writerow([ad.ad_id, f"pictures/{ad.ad_id}.png", ad.description, ad.topic])
        users, ads, devices = (
            self.random.integers(len(of), size=rows) for of in (self.users, self.ads, DEVICES)
        )
        clicks = self.random.random(rows) < self.click_rates(users, ads, devices)
        times = np.linspace(1_767_225_600, 1_767_830_400, rows).astype(int)
        log = {
            "time": times,
            "user_id": np.take(self.users, users),
            "ad_id": np.take([ad.ad_id for ad in self.ads], ads),
            "device": np.take(DEVICES, devices),
            "click": clicks.astype(int),
        }
        if old_pctr:
            everyone = np.ix_(range(len(self.users)), range(len(self.ads)), range(len(DEVICES)))
            log["old_pctr"] = self.click_rates(*everyone).mean(0)[ads, devices].round(4)
        with (folder / "clicks.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(log), *zip(*log.values(), strict=True)])
        (folder / "spec.toml").write_text(SPEC)
        return folder / "spec.toml"

"""A simulated market in which ads come and go, an oracle, and learners that know the market's true prior."""

from typing import NamedTuple

import numpy as np

from benchmarks.workload import write_csv, write_spec
from sightrank.arrays import sigmoid

DAYS, FIRST_SCORED_DAY, TICKS_A_DAY, AUCTIONS_A_DAY = 12, 6, 100, 50_000
CANDIDATES, NEW_A_DAY, LIFE_DAYS, PAST_ADS = 20, 30, 7, 3_000
MEAN_LOGIT, SPREAD, EXPLAINED, BID_SPREAD = -4.5, 0.71, 0.25, 0.3
"""Click rates' logits are normal, with the mean and spread of real headlines' in the Upworthy archive."""


class Tick(NamedTuple):
    """[auctions, candidates], but for `luck`: the winner is clicked if its rate is above that."""

    ads: np.ndarray
    bids: np.ndarray
    luck: np.ndarray


class Market:
    """Every policy meets the same auctions. `guess` is the part of an ad's logit that its feature shows."""

    def __init__(self, seed):
        self.seed, random, count = seed, np.random.default_rng(seed), PAST_ADS + DAYS * NEW_A_DAY
        self.guess = MEAN_LOGIT + random.normal(0, SPREAD * EXPLAINED**0.5, count)
        self.rates = sigmoid(self.guess + random.normal(0, SPREAD * (1 - EXPLAINED) ** 0.5, count))

    def write_past(self, folder, until, rows=900_000):
        """A week's log of ads that have ended, the whole catalogue, and a spec. Returns the spec's path.

        The ads are enough for a model to learn the guess, which the ideal learners are simply given.
        """
        random = np.random.default_rng(self.seed + 1)
        ads, times = random.integers(PAST_ADS, size=rows), np.linspace(until - 7 * 86_400, until, rows)
        log = {"time": times, "ad_id": ads, "click": (random.random(rows) < self.rates[ads]).astype(int)}
        catalogue = write_csv(
            folder / "ads.csv", [{"ad_id": np.arange(len(self.guess)), "guess": self.guess}]
        )
        log, features = write_csv(folder / "past.csv", [log]), {"guess": ("ad", "number")}
        return write_spec(folder / "spec.toml", log, features, catalogue, user_id=None, time="time")

    def tick(self, day, number):
        random, auctions = np.random.default_rng([self.seed, day, number]), AUCTIONS_A_DAY // TICKS_A_DAY
        running = PAST_ADS + np.arange(max(day + 1 - LIFE_DAYS, 0) * NEW_A_DAY, (day + 1) * NEW_A_DAY)
        ads = random.permuted(np.tile(running, (auctions, 1)), axis=1)[:, :CANDIDATES]
        return Tick(ads, random.lognormal(0, BID_SPREAD, ads.shape).round(3), random.random(auctions))


class Result(NamedTuple):
    revenue_share: float
    calibration: float
    """The winners' predicted over observed clicks."""


def play(market, policy):
    """A policy's `auction` gives each winner's place and pCTR, `learn` gets the clicks."""
    sums = np.zeros(4)
    for day in range(DAYS):
        for number in range(TICKS_A_DAY):
            tick = market.tick(day, number)
            places, pctr = policy.auction(tick)
            rows, values = np.arange(len(places)), market.rates[tick.ads] * tick.bids
            winners = tick.ads[rows, places]
            policy.learn(winners, clicks := tick.luck < market.rates[winners])
            if day + 1 >= FIRST_SCORED_DAY:
                sums += values[rows, places].sum(), values.max(1).sum(), pctr.sum(), clicks.sum()
        if day + 1 < DAYS:
            policy.night()
    return Result(sums[0] / sums[1], sums[2] / sums[3])


class IdealLearner:
    """Keeps each ad's exact posterior on a grid. It updates `never`, `daily` or `live`."""

    def __init__(self, market, updates, explore=0):
        grid = np.linspace(-4, 4, 161)
        self._rates = sigmoid(market.guess[PAST_ADS:, None] + grid * SPREAD * (1 - EXPLAINED) ** 0.5)
        self._log_posterior = np.tile(-(grid**2) / 2, (len(self._rates), 1))
        self._updates, self._explore = updates, explore
        self._update()

    def _update(self):
        weights = np.exp(self._log_posterior - self._log_posterior.max(1, keepdims=True))
        self._mean, square = (np.average(self._rates**power, 1, weights) for power in (1, 2))
        self._hope = self._mean + self._explore * np.sqrt(np.maximum(square - self._mean**2, 0))

    def auction(self, tick):
        places = (self._hope[ads := tick.ads - PAST_ADS] * tick.bids).argmax(1)
        return places, self._mean[ads[np.arange(len(places)), places]]

    def learn(self, winners, clicks):
        hits, misses = (
            np.bincount(winners - PAST_ADS, each, len(self._mean))[:, None] for each in (clicks, ~clicks)
        )
        self._log_posterior += hits * np.log(self._rates) + misses * np.log1p(-self._rates)
        if self._updates == "live":
            self._update()

    def night(self):
        if self._updates == "daily":
            self._update()

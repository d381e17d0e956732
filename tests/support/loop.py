"""The scorer and the joiner in this process, stepped by hand, so that days pass in moments."""

import asyncio

import numpy as np
import pyarrow.parquet as pq

from sightrank.api import Candidate, Event, ScoreRequest
from sightrank_pipelines.build_log import build_log
from sightrank_service.feedback.correction.replay import Replayer, follow_deployment
from sightrank_service.feedback.correction.weigher import Weigher
from sightrank_service.feedback.events import store_events
from sightrank_service.feedback.joiner import Joiner
from sightrank_service.joining import second_opinions
from sightrank_service.service import Service


def built(folder):
    return [row for path in sorted(folder.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]


class Loop:
    def __init__(self, shop, clock, **settings):
        self.shop, self.clock, self.log = shop, clock, shop.folder.with_name("log")
        self.random, self._visitors = np.random.default_rng(0), 0
        self.restart(**settings)

    def restart(self, **settings):
        self.workspace = self.shop.workspace(role="score", shed_after_ms=1e6, **settings)
        self.service, opinions = Service(self.workspace), second_opinions(self.workspace)
        self.joiner, self._weigher = Joiner(self.workspace, opinions), Weigher(self.workspace)
        self._replayer = Replayer(self.workspace, opinions)

    def score_all(self, requests):
        async def together():
            return await asyncio.gather(*map(self.service.engine.score, requests))

        answers = asyncio.run(together())
        self.service.engine.recorder.flush()
        self.service.engine.arms.flush()
        return answers

    def score(self, ad_ids, user_id="u1", **options):
        return self.score_all([ScoreRequest([Candidate(ad_id, 1) for ad_id in ad_ids], user_id, **options)])[
            0
        ]

    def pctr(self, ad_id, user_id="stranger"):
        return self.score([ad_id], user_id).results[0].pctr

    def send(self, events):
        histories = self.service.feed.config.declarations.histories
        for start in range(0, len(events), 10_000):
            store_events(self.workspace, events[start : start + 10_000], histories)

    def step(self, seconds=0):
        """Lets time pass, and does all that the joiner and the scorer would meanwhile."""
        self.clock.advance(seconds)
        follow_deployment(self.workspace)
        while self.joiner.join_next() or self.joiner.close_requests():
            pass
        if self.workspace.inbox.backlog(self.clock.now(), ["waiting"], 1):
            self.joiner.drain()
        self._replayer.update()
        self._weigher.update()
        self.service.feed.sync()
        (router := self.service.engine.router).update()
        for scorer in router.serving.scorers if self.workspace.settings.live_correction else ():
            scorer.corrections.follow()

    def show(self, rates, times, user_id=None):
        """Shows each ad to that many strangers. Returns the impressions, and clicks at just those rates."""
        offers = [Candidate(ad_id, 1) for ad_id in rates]
        users = [user_id or f"visitor{self._visitors + number}" for number in range(times)]
        self._visitors += times
        ids = [answer.request_id for answer in self.score_all([ScoreRequest(offers, user) for user in users])]
        clicks = [
            Event("click", str(request_id), ad_id)
            for ad_id, rate in rates.items()
            for request_id in self.random.choice(ids, int(rate * times + self.random.random()), replace=False)
        ]
        return [Event("impression", request_id, ad_id) for request_id in ids for ad_id in rates], clicks

    def play(self, rates, times, user_id=None):
        impressions, clicks = self.show(rates, times, user_id)
        self.send(impressions + clicks)
        self.step()

    def build(self, window_seconds=1_800):
        return build_log(self.workspace, self.log, window_seconds)

    def totals(self):
        with self.workspace.database.connect() as connection:
            return self.workspace.joins.totals(connection)

"""Revenue in a simulated market, through HTTP, as a share of an oracle's. The benchmark moves the clock."""

import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import msgspec
import numpy as np

from benchmarks.auctions import TICKS_A_DAY, IdealLearner, Market, play
from benchmarks.harness import DRIVER_CORE, SERVER_CORE, http_requests, sightrank
from benchmarks.pipelining import answers
from benchmarks.workload import Deployment
from sightrank.api import Candidate, Event, EventBatch, ScoreRequest, ScoreResponse
from sightrank.clock import DAY
from tests.support.clock import Clock
from tests.support.processes import eventually, run

POLICIES = {
    "frozen": {},
    "daily retraining": {"retrains": True},
    "live correction": {"corrects": True},
    "live correction, explore = 1": {"corrects": True, "explore": 1},
    "all three": {"retrains": True, "corrects": True, "explore": 1},
}
SEEDS = (0, 1, 2)
"""Luck alone moves a learner's share by about 0.007, so the live ones are averaged."""
_FOLLOW_SECONDS = 0.27
"""A scorer looks at the database four times a second."""


class Product:
    def __init__(self, server, deployment, spec, clock, retrains=False, corrects=False, explore=0):
        self._server, self._deployment, self._spec, self._clock = server, deployment, spec, clock
        self._retrains, self._corrects, self._explore = retrains, corrects, explore
        self._workspace, self._answers = deployment.workspace(), []

    def auction(self, tick):
        offers = (
            [*map(Candidate, ads, bids)]
            for ads, bids in zip(tick.ads.tolist(), tick.bids.tolist(), strict=True)
        )
        bodies = [msgspec.json.encode(ScoreRequest(each, top_k=1, explore=self._explore)) for each in offers]
        self._answers = answers(self._server.port, http_requests(self._deployment.key, bodies), ScoreResponse)
        winners, pctr = np.array([(int(a.results[0].ad_id), a.results[0].pctr) for a in self._answers]).T
        return (tick.ads == winners[:, None]).argmax(1), pctr

    def learn(self, winners, clicks):
        if self._retrains or self._corrects:
            events = [
                Event(kind, answer.request_id, winner)
                for answer, winner, click in zip(
                    self._answers, winners.tolist(), clicks.tolist(), strict=True
                )
                for kind in ("impression", "click")[: 1 + click]
            ]
            self._server.http.post(
                "/v1/events", content=msgspec.json.encode(EventBatch(events))
            ).raise_for_status()
            self._catch_up()
        self._clock.advance(DAY / TICKS_A_DAY)

    def _catch_up(self):
        """Waits the moments that the service needs, which in a real market pass between any two auctions."""
        inbox, evidence = self._workspace.inbox, self._workspace.evidence
        eventually(lambda: not inbox.backlog(self._clock.now(), ["new", "waiting"], 1_000), 120)
        if self._corrects:
            eventually(
                lambda: all(
                    entry.click_weight
                    for entry in evidence.entries()
                    if entry.model == self._answers[0].model
                ),
                120,
            )
            time.sleep(_FOLLOW_SECONDS)

    def night(self):
        if self._retrains:
            folder, log, clock = (
                self._deployment.folder,
                self._deployment.folder / "log",
                self._clock.variables,
            )
            run(folder, "events", "build", "--out", log, **clock)
            run(folder, "train", self._spec, "--warm-start", f"--set=data.log={log}", check=False, **clock)
            live = self._workspace.deployments.current().live
            eventually(lambda: self._server.score([], None)["model"] == live, 120)
            time.sleep(3)


def _play_one(folder, name, seed):
    """The product's result, and then the ideal learner's."""
    options, folder = POLICIES[name], folder / str(seed)
    deployment = Deployment.of(folder / "first").copy(f"policy-{list(POLICIES).index(name)}")
    clock, corrects = Clock(deployment.folder), options.get("corrects", False)
    settings = clock.variables | {"live_correction": corrects, "role": "score", "shed_after_ms": 60_000}
    with sightrank(
        deployment, cores=(SERVER_CORE, DRIVER_CORE), write_timeout_seconds=60, **settings
    ) as server:
        ours = play(Market(seed), Product(server, deployment, folder / "spec.toml", clock, **options))
    updates = "live" if corrects else "daily" if options else "never"
    return *ours, play(
        Market(seed), IdealLearner(Market(seed), updates, options.get("explore", 0))
    ).revenue_share


def measure(workloads):
    shutil.rmtree(folder := workloads.folder / "closed-loop", ignore_errors=True)
    for seed in SEEDS:
        (its := folder / str(seed)).mkdir(parents=True)
        run(its / "first", "train", Market(seed).write_past(its, time.time()))
    # The policies mostly wait for the service's timers, so they run together.
    with ProcessPoolExecutor(len(POLICIES) * len(SEEDS)) as pool:
        seeds = {name: SEEDS if name.startswith("live") else SEEDS[:1] for name in POLICIES}
        runs = {
            name: [pool.submit(_play_one, folder, name, seed) for seed in its] for name, its in seeds.items()
        }
        for name, its in runs.items():
            ours, calibration, ideal = np.mean([each.result() for each in its], 0)
            figures = f"{ours:.3f}; an ideal learner {ideal:.3f}; predicted / observed {calibration:.3f}"
            yield f"{name}, {len(its)} seed{'s' * (len(its) > 1)}", figures

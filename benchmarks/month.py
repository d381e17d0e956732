"""A simulated month of 48,000 impressions a day: whether the daily jobs slow down, or the stores grow."""

import json
import time
from functools import partial
from typing import NamedTuple

from benchmarks.harness import SERVER_CORE, interleaved, pinned, seconds_each, sightrank
from benchmarks.joining import Traffic, is_joined
from sightrank.clock import HOUR
from tests.support.clock import Clock
from tests.support.processes import eventually, run

RETENTION_DAYS = 10


class Jobs(NamedTuple):
    build_seconds: float
    training_seconds: float


def measure(workloads):
    deployment, spec, evenings = workloads.deployment("default").copy("month"), workloads.tag_spec(), {}
    folder, clock = deployment.folder, Clock(deployment.folder)
    kept = dict.fromkeys(("event_retention_days", "record_retention_days"), RETENTION_DAYS)
    sightrank_run = partial(run, folder, **clock.variables, **kept)
    for day in range(1, 31):
        with sightrank(deployment, role="score", shed_after_ms=1_000, **clock.variables, **kept) as server:
            _play_a_day(Traffic(server, deployment.key, first_user=2_400 * day), clock)
            eventually(partial(is_joined, deployment.workspace()), 60)
        if day in (2, 30):
            evenings[day] = deployment.copy(f"day-{day}"), clock.now() - time.time()
        sightrank_run(*_build(folder))
        # Three retrainings catch up with the month, so that the last one, too, has a day of new rows.
        if day in (1, 27, 28, 29):
            trained = json.loads(sightrank_run(*_retrain(folder, spec), check=False).stdout)
            sightrank_run("models", "promote", trained["model"])  # the clicks are random, so the gate is too
        if day % 10 == 0:
            sightrank_run("prune")
            yield f"day {day}: the stores, which keep {RETENTION_DAYS} days", _sizes(folder)
    jobs = interleaved({day: partial(_jobs, spec, *evening) for day, evening in evenings.items()})
    for day, (building, training) in jobs.items():
        yield f"day {day}: events build; train --warm-start", f"{building:.1f} s; {training:.1f} s"


def _play_a_day(traffic, clock):
    for _ in range(24):
        traffic.post(traffic.events(100, 20))
        time.sleep(0.05)
        clock.advance(HOUR)


def _build(folder):
    return "events", "build", "--out", folder / "log"


def _retrain(folder, spec):
    settings = (f"data.log={folder / 'log'}", "train.epochs=1", "train.batch_size=4096")
    return "train", spec, "--warm-start", "--json", *(f"--set={each}" for each in settings)


def _jobs(spec, evening, seconds_ahead):
    """Both days' jobs are timed at the month's end, taking turns, on copies of the stores as they were."""
    (clock := Clock(folder := evening.copy("jobs").folder)).advance(seconds_ahead)
    with pinned(SERVER_CORE):
        building = seconds_each(partial(run, folder, *_build(folder), **clock.variables))
        training = seconds_each(partial(run, folder, *_retrain(folder, spec), check=False, **clock.variables))
    return Jobs(building, training)


def _sizes(folder):
    parts = {"database": "sightrank.db", "records": "requests/*/*", "joined rows": "impressions/*"}
    sizes = {name: sum(path.stat().st_size for path in folder.glob(glob)) for name, glob in parts.items()}
    return ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items())

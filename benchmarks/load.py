"""Scoring under pressure: a fixed arrival rate, overload, recording, and models swapped under load."""

import shutil
import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.arrivals import at_rate
from benchmarks.harness import DRIVER_CORE, http_requests, interleaved, memory, pinned, sightrank, wrk
from benchmarks.workload import KINDS, Deployment, bodies, write_ads, write_tag_log
from tests.support.processes import RedisServer, run

SWAPS, SWAPPED_ADS = 50, 10_000


def measure(workloads):
    for kind in KINDS:
        deployment = workloads.deployment(kind)
        with sightrank(deployment) as server, sightrank(deployment, record=False) as unrecorded:
            for size in (10, 100, 500):
                requests = http_requests(deployment.key, bodies(size))
                rates = interleaved(
                    {s: partial(wrk, s.port, requests) for s in (server, unrecorded)}, rounds=5
                )
                capacity, cost = (
                    rates[server].per_second,
                    1 - rates[server].per_second / rates[unrecorded].per_second,
                )
                title = f"{kind}, {size} candidates"
                yield f"{title}: recording costs", f"{cost:.1%}"
                if size == 100:
                    yield f"{title}: 70% of capacity", _steady(server, requests, 0.7 * capacity)
                if size == 500:
                    yield f"{title}: twice capacity", _overloaded(server, requests, 2 * capacity)
    yield from _swaps(workloads)
    yield from _propagation(workloads)


def _propagation(workloads):
    deployment, redis = workloads.deployment("pictures").copy("propagation"), RedisServer(workloads.folder)
    try:
        for title, settings in (("with Redis", {"redis_url": redis.url}), ("without", {})):
            with sightrank(deployment, **settings) as first, sightrank(deployment, **settings) as second:
                delays = [_delay(first, second, f"{title}{number}") for number in range(20)]
            yield (
                f"a change reaches another server, {title}",
                f"median {median(delays):.0f} ms, at most {max(delays):.0f} ms",
            )
    finally:
        redis.kill()


def _delay(first, second, ad_id):
    first.upload(ad_id).raise_for_status()
    started = time.perf_counter()
    while second.score([ad_id])["unknown_ads"]:
        assert time.perf_counter() - started < 10
    return 1e3 * (time.perf_counter() - started)


def _steady(server, requests, rate):
    runs = [at_rate(server.port, requests, rate, 4) for _ in range(3)]
    return f"{rate:,.0f}/s, p99 {median(run.p99() for run in runs):.1f} ms, statuses {runs[-1].counts}"


def _overloaded(server, requests, rate):
    before = memory(server.process.pid)["VmRSS"]
    result = at_rate(server.port, requests, rate, 25, connections=900)
    growth = (memory(server.process.pid)["VmRSS"] - before) / 1e6
    latencies = f"p99 {result.p99():.0f} ms accepted and {result.p99(503):.0f} ms refused"
    return f"{rate:,.0f}/s, {result.counts}, {latencies}, memory {growth:+.0f} MB"


def _swaps(workloads):
    folder, ads = workloads.folder / "swaps", workloads.file("few-ads.csv", write_ads, 0, SWAPPED_ADS)
    shutil.rmtree(folder, ignore_errors=True)
    log = workloads.file("few-tags.csv", write_tag_log, SWAPPED_ADS)
    for seed in (0, 1):
        settings = [f"data.ads={ads}", f"data.log={log}", "train.epochs=1", f"train.seed={seed}"]
        run(folder, "train", workloads.tag_spec(), *(f"--set={setting}" for setting in settings))
    deployment = Deployment.of(folder)
    requests = http_requests(deployment.key, bodies(100, SWAPPED_ADS))
    with sightrank(deployment) as server:
        rate = 0.3 * wrk(server.port, requests).per_second
        calm = at_rate(server.port, requests, rate, 10)
        swapper = [
            sys.executable,
            "-m",
            "benchmarks.swapper",
            deployment.folder,
            server.url,
            str(server.process.pid),
            str(SWAPS),
        ]
        with (
            pinned(DRIVER_CORE),
            subprocess.Popen(swapper, stdout=subprocess.PIPE, text=True) as process,
        ):
            swapping = at_rate(
                server.port, requests, rate, 20 * SWAPS, until=lambda: process.poll() is not None
            )
            summary = process.stdout.read().strip()
        assert process.returncode == 0
    yield (
        f"{SWAPS} swaps at {rate:,.0f}/s",
        f"p99 {swapping.p99():.2f} ms against {calm.p99():.2f} ms, statuses {swapping.counts}",
    )
    yield f"{SWAPS} swaps", summary

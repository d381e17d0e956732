"""The other commands and routes, on small and large inputs."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    DRIVER_CORE,
    command,
    http_requests,
    pinned,
    seconds_each,
    sightrank,
    usage,
    wrk,
)
from benchmarks.workload import ADS, REQUEST_FIELDS, USERS, bodies, write_tag_log
from sightrank.api import Candidate, Event
from sightrank.client import Client


def measure(workloads):
    program = [Path(sys.executable).with_name("sightrank"), "--help"]
    yield "sightrank --help", f"{sorted(usage(program).seconds for _ in range(5))[2]:.2f} s"
    yield from _files(workloads)
    yield from _loop(workloads)
    yield from _reads(workloads.deployment("pictures"))


def _files(workloads):
    out, categorical, tags = (
        workloads.folder / "out.csv",
        workloads.deployment("categorical"),
        workloads.deployment("default"),
    )
    workloads.categorical_spec(10)
    logs = {
        "22 categories, 1 million rows": (categorical, workloads.folder / "categorical-1.csv", 1e6),
        "22 categories, 10 million rows": (categorical, workloads.folder / "categorical-10.csv", 1e7),
        "30 tags, 1,000 rows": (tags, workloads.file("tags-small.csv", write_tag_log, 1_000), 1e3),
        "30 tags, 2 million rows": (tags, workloads.file("tags-large.csv", write_tag_log, 2_000_000), 2e6),
    }
    for title, (deployment, log, rows) in logs.items():
        used = command(deployment.folder, "predict", log, "--out", out)
        yield (
            f"predict, {title}",
            f"{used.seconds:.1f} s, {rows / used.seconds:,.0f} rows/s, {used.peak_bytes / 1e6:,.0f} MB",
        )
    log, drafted = workloads.folder / "categorical-1.csv", workloads.folder / "drafted.toml"
    drafted.unlink(missing_ok=True)
    yield "evaluate, 1 million rows", f"{command(categorical.folder, 'evaluate', log).seconds:.1f} s"
    yield (
        "init, 1 million rows",
        f"{command(categorical.folder, 'init', log, '--out', drafted).seconds:.1f} s",
    )
    yield f"ads export, {ADS:,}", f"{command(tags.folder, 'ads', 'export', out).seconds:.1f} s"
    yield "keys create", f"{command(tags.folder, 'keys', 'create', '--scope', 'score').seconds:.2f} s"
    yield "models list", f"{command(tags.folder, 'models', 'list').seconds:.2f} s"


def _loop(workloads):
    deployment = workloads.deployment("default").copy("loop")
    log = deployment.folder / "log"
    features = {name: [f"t{tag}" for tag in range(10)] for name in REQUEST_FIELDS}
    with sightrank(deployment) as server, Client(server.url, deployment.key) as client, pinned(DRIVER_CORE):
        for size in (10, 500):
            offers = [Candidate(f"ad{number}", 0.5) for number in range(size)]
            call = partial(client.score, offers, user_id="u1", features=features)
            yield f"client.score, {size} candidates", f"{1e3 * seconds_each(call, 500):.2f} ms"
        events = []
        for number in range(10_000):
            answer = client.score(
                [Candidate(f"ad{20 * number % ADS + n}", 0.5) for n in range(20)],
                user_id=f"u{number}",
                features=features,
            )
            events += [Event("impression", answer.request_id, result.ad_id) for result in answer.results]
        for size, sent in ((1, events[:200]), (1_000, events)):
            batches = (sent[start : start + size] for start in range(0, len(sent), size))
            seconds = seconds_each(
                lambda batches=batches: client.post_events(next(batches)), len(sent) // size
            )
            yield (
                f"POST /v1/events, {size:,} a batch",
                f"{1e3 * seconds:.1f} ms, {size / seconds:,.0f} events/s",
            )
        users = iter(range(USERS))
        yield (
            "PUT /v1/users",
            f"{1e3 * seconds_each(lambda: client.put_user(f'u{next(users)}', features), 1_000):.1f} ms",
        )
        bare = [
            body.replace(body[body.index(b'"features"') : body.index(b'"candidates"')], b"")
            for body in bodies(100)
        ]
        yield (
            "scoring with stored profiles, 100 candidates",
            f"{wrk(server.port, http_requests(deployment.key, bare)).per_second:,.0f}/s",
        )
        yield "GET /metrics", f"{1e3 * seconds_each(partial(server.http.get, '/metrics'), 50):.1f} ms"
    for title in (f"{len(events):,} impressions", "again"):
        yield (
            f"events build, {title}",
            f"{command(deployment.folder, 'events', 'build', '--out', log, '--window', '0s').seconds:.1f} s",
        )
    yield "prune", f"{command(deployment.folder, 'prune').seconds:.1f} s"


def _reads(deployment):
    with sightrank(deployment) as server, pinned(DRIVER_CORE):
        for path in ("", "/similar", "/thumbnail"):
            yield (
                f"GET /v1/ads/{{id}}{path}",
                f"{1e3 * seconds_each(partial(server.http.get, f'/v1/ads/ad1{path}'), 100):.1f} ms",
            )

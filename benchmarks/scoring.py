"""Scoring over HTTP, beside mosec and FastAPI."""

from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np

from benchmarks.harness import (
    SERVER_CORE,
    http_requests,
    interleaved,
    peer,
    pinned,
    seconds_each,
    sightrank,
    wrk,
)
from benchmarks.peers import ranker
from benchmarks.peers.handover import hand_over, matrix_product
from benchmarks.workload import bodies

SIZES = (10, 100, 500)
# Per candidate: three stored vectors into 100 units, and then the layers of 75, 50, 25 and 1.
JOIN_OPERATIONS = 2 * (300 * 100 + 100 * 75 + 75 * 50 + 50 * 25 + 25)


def measure(workloads):
    for kind in ("usm", "default"):
        deployment = workloads.deployment(kind)
        folder = hand_over(deployment, as_written=kind == "usm")
        with ExitStack() as stack:
            ports = {"Sightrank": stack.enter_context(sightrank(deployment)).port}
            peers = {
                "mosec": ("mosec_server", "request", 8),
                "mosec, unbatched": ("mosec_server", "request", 1),
            }
            peers["FastAPI"] = ("fastapi_server", "request", 1)
            if kind == "usm":
                peers["mosec, as written"] = ("mosec_server", "as_written", 8)
            for name, (module, graph, batch) in peers.items():
                ports[name] = stack.enter_context(peer(module, folder=folder, graph=graph, batch=batch))
            for size in SIZES:
                yield from _compare(
                    f"{kind}, {size} candidates", ports, deployment.key, bodies(size), kind, folder
                )


def _compare(title, ports, key, sent, kind, folder):
    _check_agreement(ports, key, sent[:3])
    requests = http_requests(key, sent)
    rates = interleaved({name: partial(wrk, port, requests) for name, port in ports.items()})
    ours = rates.pop("Sightrank").per_second
    yield f"{title}: Sightrank", f"{ours:,.0f}/s"
    for name, theirs in rates.items():
        yield f"{title}: {name}", f"{theirs.per_second:,.0f}/s; ours is {ours / theirs.per_second:.2f}×"
    alone = interleaved(
        {
            name: partial(wrk, port, requests, connections=1)
            for name, port in ports.items()
            if "written" not in name
        }
    )
    for name, latency in alone.items():
        yield (
            f"{title}, one connection: {name}",
            f"median {latency.median_ms:.3f} ms, p99 {latency.p99_ms:.3f} ms",
        )
    if kind == "usm" and title.endswith(f" {SIZES[-1]} candidates"):
        yield from _graphs_alone(folder, sent, alone["Sightrank"].median_ms)


def _check_agreement(ports, key, sent):
    with httpx.Client(
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        timeout=60,
        trust_env=False,
    ) as http:
        for body in sent:
            answers = [
                http.post(f"http://127.0.0.1:{port}/v1/score", content=body).json()["results"]
                for port in ports.values()
            ]
            ours, *others = ({result["ad_id"]: result["pctr"] for result in answer} for answer in answers)
            for theirs in others:
                np.testing.assert_allclose(
                    [theirs[ad_id] for ad_id in ours], list(ours.values()), atol=1e-5, rtol=0
                )


def _graphs_alone(folder, sent, whole_request_ms):
    with pinned(SERVER_CORE):
        times = {}
        for graph, count in (("as_written", 20), ("request", len(sent))):
            model = ranker.Ranker(graph, folder)
            inputs = iter([model.inputs(ranker.decode(body)) for body in sent[:count]])
            times[graph] = seconds_each(lambda: model.session.run(None, next(inputs)), count)  # noqa: B023
        product, operations = matrix_product(folder)
        peak = operations / seconds_each(product, 200)
    written = 1e3 * times["as_written"]
    yield (
        "the as-written graph alone, 500 candidates",
        f"{written:.1f} ms; our whole request is {written / whole_request_ms:.0f}× faster",
    )
    rate = SIZES[-1] * JOIN_OPERATIONS / times["request"]
    yield (
        "our graph alone, 500 candidates",
        f"{1e3 * times['request']:.3f} ms; {rate / 1e9:.0f} GFLOP/s, "
        f"{rate / peak:.0%} of a plain product's {peak / 1e9:.0f}",
    )

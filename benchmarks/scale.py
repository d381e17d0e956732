"""A million ads against a hundred thousand."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    DRIVER_CORE,
    SERVER_CORE,
    command,
    http_requests,
    interleaved,
    memory,
    sightrank,
    wrk,
)
from benchmarks.workload import ADS, KINDS, bodies, write_ads
from sightrank.registry.model_card import EMBEDDINGS, model_card
from sightrank.storage.ads import Ad
from sightrank_service.scoring.model import Model
from tests.support.processes import eventually

MILLION = 1_000_000


def measure(workloads):
    more = workloads.file("more-ads.csv", write_ads, ADS, MILLION - ADS)
    for kind in KINDS:
        small = workloads.deployment(kind)
        large = small.copy("million")
        yield (
            f"{kind}: ads import, 900,000",
            f"{(MILLION - ADS) / command(large.folder, 'ads', 'import', more).seconds:,.0f} ads/s",
        )
        with ExitStack() as stack:
            few, started = stack.enter_context(sightrank(small)), time.perf_counter()
            many = stack.enter_context(sightrank(large))
            yield f"{kind}: ready with a million ads", f"{time.perf_counter() - started:.1f} s"
            extra = (memory(many.process.pid)["VmRSS"] - memory(few.process.pid)["VmRSS"]) / (MILLION - ADS)
            workspace = small.workspace()
            row = sum(
                part.nbytes for part in Model(workspace, model_card(workspace).id).ad_parts([Ad("")]).values()
            )
            yield f"{kind}: memory", f"{extra:,.0f} bytes an ad, of which its rows are {row:,}"
            for size in (100, 500):
                contenders = {
                    ads: partial(wrk, server.port, http_requests(small.key, bodies(size, ads)))
                    for ads, server in ((ADS, few), (MILLION, many))
                }
                rates = interleaved(contenders, rounds=5)
                yield (
                    f"{kind}, {size} candidates: throughput kept",
                    f"{rates[MILLION].per_second / rates[ADS].per_second:.0%}",
                )
    yield "usm, two workers", _sharing(workloads.deployment("usm"))


def _sharing(deployment):
    with sightrank(deployment, "--workers", 2, cores=(SERVER_CORE, DRIVER_CORE)) as server:
        eventually(lambda: server.metric("ready_workers") == 2, 60)
        children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
        maps = [
            Path(f"/proc/{child}/smaps").read_text().partition(EMBEDDINGS)[2].split() for child in children
        ]
        sizes = [
            (int(words[words.index("Rss:") + 1]), int(words[words.index("Pss:") + 1]))
            for words in maps
            if words
        ]
    return f"each maps {sizes[0][0] / 1e3:.0f} MB of embeddings, and is charged {sizes[0][1] / 1e3:.0f} MB"

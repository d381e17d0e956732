import json
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

from tests.support.loop import built
from tests.support.processes import children, eventually
from tests.support.traffic import accepted, repeatedly

ADS = [f"ad{number}" for number in range(40)]


def is_running(process_id):
    with suppress(OSError):
        return Path(f"/proc/{process_id}/cmdline").read_bytes() != b""
    return False


def test_joiners_that_are_killed_at_any_moment_lose_nothing_and_count_nothing_twice(site, tmp_path):
    servers, draws, sent = [site.start("--role", "score") for _ in range(2)], random.Random(0), {}

    def visit():
        request_id = draws.choice(servers).score(ADS, f"v{len(sent)}")["request_id"]
        clicks = {(request_id, ad_id): int(draws.random() < 0.2) for ad_id in ADS}
        events = [
            {"type": kind, "request_id": request_id, "ad_id": ad_id}
            for (_, ad_id), click in clicks.items()
            for kind in ("impression", "click")[: 1 + click]
        ]
        for server in servers:
            accepted(lambda server=server: server.http.post("/v1/events", json={"events": events[::-1]}))
        sent.update(clicks)

    with repeatedly([server.wait() for server in servers] and visit):
        for turn in range(6):
            server, joined = servers[turn % 2], servers[0].metric("joined_impressions")
            eventually(lambda joined=joined: servers[0].metric("joined_impressions") > joined, 60)
            time.sleep(draws.random())
            for joiner in eventually(lambda server=server: children(server.process.pid)):
                with suppress(ProcessLookupError):
                    os.kill(joiner, signal.SIGKILL)
    eventually(lambda: servers[0].metric("live_impressions") >= len(sent), 60)
    counts = json.loads(
        site.run("events", "build", "--out", tmp_path / "log", "--window", "0s", "--json").stdout
    )
    assert (counts["rows"], counts["unrecorded"]) == (len(sent), 0)
    assert {(row["request_id"], row["ad_id"]): row["click"] for row in built(tmp_path / "log")} == sent
    [outcome] = site.workspace.outcomes.totals()
    assert (outcome.impressions, outcome.clicks) == (len(sent), sum(sent.values()))


def test_a_joiner_ends_with_its_server_and_without_one_the_lag_shows(standalone):
    server = standalone.serve("--role", "score")
    [joiner] = eventually(lambda: children(server.process.pid))
    server.process.kill()
    eventually(lambda: not is_running(joiner), 30)

    server = standalone.serve("--role", "score", join=False)
    event = {"type": "impression", "request_id": server.score(["ad1"])["request_id"], "ad_id": "ad1"}
    accepted(lambda: server.http.post("/v1/events", json={"events": [event]}))
    eventually(lambda: server.metric("joiner_lag_seconds") > 2)
    assert not children(server.process.pid)

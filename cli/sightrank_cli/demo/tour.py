"""Runs the demo."""

import json
import math
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import httpx

from sightrank.api import Candidate, Event
from sightrank.client import Client
from sightrank.errors import Conflict, Unavailable
from sightrank.progress import note
from sightrank.registry.model_card import model_cards
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_cli.demo.world import COLOURS, DrawnAd, World
from sightrank_cli.output import metrics_table, table
from sightrank_pipelines.demo_data import demo_folder, is_demo
from sightrank_pipelines.train import train

_START_SECONDS = 60
_ROUNDS, _IMPRESSIONS_A_ROUND, _HIT_RATE = 3, 40, 0.7
_LEARNING_SECONDS = 30


def run_demo(workspace: Workspace, overrides: Sequence[str]) -> None:
    folder = demo_folder(workspace)
    if not all(is_demo(workspace, card.schema) for card in model_cards(workspace)):
        raise Conflict(f"{workspace.folder} holds your own models; give the demo another --workspace")
    world = World()
    note(f"Drawing {len(world.ads)} ads. The clicks on them are simulated, so the figures below are too.")
    done = train(workspace, load_spec(world.write(folder), overrides), warm_start=False, promote=True)
    assert done
    print(f"Trained {done.model} on simulated clicks. On validation rows:\n{metrics_table(done.metrics)}")

    _, key = workspace.keys.create("admin")
    new_ad = world.add_ad("red")
    (picture := folder / "new-ad.png").write_bytes(new_ad.picture())
    with _serving() as url, Client(url, key) as client:
        record = client.put_ad("new-ad", new_ad.picture(), {"topic": new_ad.topic})
        print(f"\nUploaded new-ad, a red {new_ad.shape} that nobody has seen.")
        print(f"Its visual IDs are {record.visual_ids}.")
        _show_ranks(client, world, new_ad)
        _show_learning(client, world)

    command = "sightrank" if shutil.which("sightrank") else shlex.quote(os.path.relpath(sys.argv[0]))
    request = {"user_id": "u1", "candidates": [{"ad_id": "new-ad", "bid": 0.5}, {"ad_id": "ad1", "bid": 0.5}]}
    print(
        f"\nThe report: {done.report}\n"
        f"\nServe it, with a console at http://127.0.0.1:8000:\n"
        f"  {command} serve --workspace {shlex.quote(os.path.relpath(workspace.folder))}\n"
        f"\nThen, in another terminal:\n  KEY={key}\n"
        f'  curl -X PUT -H "Authorization: Bearer $KEY" -F image=@{shlex.quote(os.path.relpath(picture))}'
        " http://127.0.0.1:8000/v1/ads/new-ad\n"
        f"  curl -H \"Authorization: Bearer $KEY\" http://127.0.0.1:8000/v1/score -d '{json.dumps(request)}'"
    )


def _show_ranks(client: Client, world: World, new_ad: DrawnAd) -> None:
    colours = [colour for colour in COLOURS if colour != "red"]
    ads = {ad.ad_id: ad for ad in (next(ad for ad in world.ads if ad.colour == colour) for colour in colours)}
    ads["new-ad"] = new_ad
    liking = world.colour_tastes[:, 0] - world.colour_tastes.mean(axis=1)
    for user, taste in ((liking.argmax(), "likes"), (liking.argmin(), "dislikes")):
        ranked = client.score([Candidate(ad_id, 0.5) for ad_id in ads], user_id=world.users[user]).results
        rows = [(r.rank, r.ad_id, ads[r.ad_id].description, r.pctr, r.ecpm) for r in ranked]
        print(f"\nRanks for {world.users[user]}, who {taste} red, at 0.50 a click:")
        print(table(("rank", "ad", "picture", "pCTR", "eCPM"), rows))


def _show_learning(client: Client, world: World) -> None:
    """Lets the new ad turn out to be a hit, and watches its pCTR follow."""
    offer = [Candidate("new-ad", 0.5)]

    def pctr() -> float:
        return client.score(offer).results[0].pctr

    rows, clicks = [(0, 0, pctr())], 0
    for shown in range(_IMPRESSIONS_A_ROUND, _IMPRESSIONS_A_ROUND * _ROUNDS + 1, _IMPRESSIONS_A_ROUND):
        requests = [client.score(offer).request_id for _ in range(_IMPRESSIONS_A_ROUND)]
        clicked = [request for request in requests if world.random.random() < _HIT_RATE]
        events = [Event("impression", request, "new-ad") for request in requests]
        client.post_events([*events, *(Event("click", request, "new-ad") for request in clicked)])
        clicks, deadline = clicks + len(clicked), time.monotonic() + _LEARNING_SECONDS
        while math.isclose(pctr(), rows[-1][2], rel_tol=1e-3) and time.monotonic() < deadline:
            time.sleep(0.1)
        rows.append((shown, clicks, pctr()))
    print(
        f"\nNow {_HIT_RATE:.0%} of visitors click new-ad. Its pCTR follows within seconds, with no training:"
    )
    print(table(("impressions", "clicks", "pCTR"), rows))


@contextmanager
def _serving() -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    quiet = {"SIGHTRANK_LOG_LEVEL": "warning", "SIGHTRANK_DRAIN_SECONDS": "0", "SIGHTRANK_ROLE": "all"}
    command = [sys.executable, "-m", "sightrank_cli", "serve", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | quiet) as server:
        try:
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/readyz", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            else:
                raise Unavailable("the demo's server did not start")
            yield url
        finally:
            server.terminate()

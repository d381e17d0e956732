import json
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

import httpx

from sightrank.storage.encodings import content_hash
from tests.support.processes import COMMAND, environment, eventually
from tests.support.shapes import shapes
from tests.support.shop import read_rows, write_rows
from tests.support.traffic import knows, put, repeatedly


@contextmanager
def killed_after(site, *arguments):
    """Runs a command for as long as the block does. It gives a way to wait for the command's progress."""
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=environment(site.shop.folder), stdout=subprocess.DEVNULL) as process:
        try:
            yield lambda condition: eventually(lambda: condition() or process.poll() is not None, 600)
            assert process.poll() is None, "the command ended before it could be killed"
        finally:
            process.kill()


def test_every_acknowledged_upload_survives_a_kill(site):
    server, pictures, numbers = site.serve(), [picture for picture, _ in shapes(300)], count()
    acknowledged = {}

    def upload():
        with suppress(httpx.TransportError):
            number = next(numbers) % len(pictures)
            if (response := server.upload(f"new{number}", pictures[number], {"price": number})).is_success:
                acknowledged[f"new{number}"] = response.json()

    with repeatedly(*[upload] * 4):
        eventually(lambda: len(acknowledged) >= 20, 60)
        server.process.kill()

    server = site.serve()
    stored = site.workspace.ads.find(f"new{number}" for number in range(len(pictures)))
    assert acknowledged == {ad_id: server.http.get(f"/v1/ads/{ad_id}").json() for ad_id in acknowledged}
    for ad_id, ad in stored.items():
        assert content_hash(site.workspace.creatives.read(ad.image_sha256)) == ad.image_sha256
        assert server.http.get(f"/v1/ads/{ad_id}").json()["visual_ids"]
        assert knows(server, ad_id)
    put(server, "afterwards", pictures[-1])


def test_a_killed_import_is_finished_by_running_it_again(standalone, tmp_path):
    data, ads = standalone.shop.spec.parent, standalone.workspace.ads
    known = read_rows(data / "ads.csv")
    rows = [ad | {"ad_id": f"new{n}", "image": data / ad["image"]} for n, ad in enumerate(known * 40)]
    file = write_rows(tmp_path / "more.csv", rows)
    with killed_after(standalone, "ads", "import", file) as wait_until:
        wait_until(lambda: ads.count() > len(known))
    finished = ads.count() - len(known)
    assert 0 < finished < len(rows)

    again = json.loads(standalone.run("ads", "import", file, "--json").stdout)
    assert (again["unchanged"], again["stored"]) == (finished, len(rows) - finished)
    assert all(ad.image_sha256 for ad in ads.find(row["ad_id"] for row in rows).values())


def test_training_killed_midway_or_while_publishing_changes_nothing_and_can_run_again(standalone):
    shop, workspace, server = standalone.shop, standalone.workspace, standalone.serve()
    train = ["train", shop.spec, "--set", "model.kind=lr", "--set", "train.epochs=1"]
    manifests = set(shop.folder.glob("bundles/*/manifest.json"))

    with killed_after(standalone, *train) as wait_until:
        wait_until(lambda: list(shop.folder.glob("cache/.partial-*/*")))
    # While the writers' lock is held here, a bundle's files can be written, but not its row.
    with workspace.database.change(), killed_after(standalone, *train) as wait_until:
        wait_until(lambda: set(shop.folder.glob("bundles/*/manifest.json")) - manifests)
    assert workspace.bundles.ids("model") == [shop.other, shop.live]
    assert server.score([])["model"] == shop.live

    model = json.loads(standalone.run(*train, "--json").stdout)["model"]
    assert workspace.bundles.ids("model") == [model, shop.other, shop.live]
    eventually(lambda: server.score([])["model"] == model)

import json
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

from PIL import Image

from sightrank.storage.creatives import creative_key
from sightrank.storage.encodings import content_hash
from sightrank_pipelines.train import train
from tests.support.processes import COMMAND, environment, eventually
from tests.support.shapes import shapes
from tests.support.simulation import impressions, spec_for
from tests.support.stores import frozen
from tests.support.traffic import accepted, assert_try_again, knows, put

ROOM_BYTES = 100_000


def noise():
    """A picture that does not fit in the room that is left."""
    Image.frombytes("RGB", (256, 256), random.Random(0).randbytes(3 << 16)).save(file := BytesIO(), "PNG")
    return file.getvalue()


def limit_files(process_id, size):
    resource.prlimit(process_id, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_acknowledges_nothing_and_scoring_goes_on(standalone):
    server, features = standalone.serve(), {"title": "long " * 3_000}
    limit_files(server.process.pid, ROOM_BYTES)
    assert_try_again(server.upload("picture", noise()), "the file store could not write")
    responses = {f"text{number}": server.upload(f"text{number}", None, features) for number in range(10)}
    assert_try_again(responses["text9"], "the database is unavailable")
    stored = {ad_id for ad_id, response in responses.items() if response.is_success}
    assert standalone.workspace.ads.find(["picture", *responses]).keys() == stored
    assert knows(server, "ad1")
    assert not list(standalone.shop.folder.rglob(".partial-*"))

    limit_files(server.process.pid, resource.RLIM_INFINITY)
    put(server, "picture", noise())
    assert knows(server, "picture")


def test_an_import_onto_a_full_disk_says_so_in_one_line(standalone, tmp_path):
    (tmp_path / "noise.png").write_bytes(noise())
    (file := tmp_path / "ads.csv").write_text(
        "ad_id,image,topic,price,labels,title,slogan\nnew,noise.png,,,,,\n"
    )
    done = subprocess.run(
        [*COMMAND, "ads", "import", file],
        env=environment(standalone.shop.folder),
        preexec_fn=lambda: limit_files(0, ROOM_BYTES),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: the file store could not write creatives/")
    assert not standalone.workspace.ads.find(["new"])


def test_a_hung_file_store_refuses_pictures_and_loses_no_recorded_request(cluster, s3, tmp_path):
    server, [(picture, _)] = cluster.serve(write_timeout_seconds=1), shapes(1)
    with frozen(s3.process.pid):
        eventually(lambda: "the store did not finish" in server.upload("ad1", picture, {"price": 1}).text, 30)
        request_id = server.score(["ad2"])["request_id"]
        put(server, "ad1", price=2)
        assert server.http.get("/readyz").status_code == 200
        event = {"type": "impression", "request_id": request_id, "ad_id": "ad2"}
        accepted(lambda: server.http.post("/v1/events", json={"events": [event]}))
    files = cluster.workspace.files
    eventually(lambda: [*files.list("requests")] and files.exists(creative_key(content_hash(picture))), 30)
    built = cluster.run("events", "build", "--out", tmp_path / "log", "--window", "0s", "--json")
    assert json.loads(built.stdout)["rows"] == 1
    assert cluster.workspace.ads.get("ad1", None).features == {"price": 2}, "the refused upload landed late"


def test_a_finished_training_waits_for_the_file_store_to_come_back(workspace, tmp_path, capfd):
    (blocked := workspace.folder / "bundles").write_text("a file, where a folder must go")
    spec = spec_for(tmp_path, impressions(2_000), train={"epochs": 1})
    said = []
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, workspace, spec, False, True)
        eventually(lambda: "Trying again" in (said.append(capfd.readouterr().err) or "".join(said)), 300)
        blocked.unlink()
    assert training.result().model == workspace.deployments.current().live

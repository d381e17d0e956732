import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from sightrank.errors import Conflict
from sightrank.settings import Settings
from sightrank.storage.workspace import Workspace
from sightrank_training.distributed import training_device
from tests.support import ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    Workspace(Settings(workspace=folder / "workspace"))
    return folder


@pytest.fixture(scope="module")
def results(folder, backbones, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", ranks.__name__, folder, *backbones]
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": rank}, cwd=pytestconfig.rootpath)
        for rank in "01"
    ]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def test_every_rank_ends_with_the_same_results(results):
    assert results[0] == results[1]


def test_two_processes_train_the_same_codebook_as_one(results):
    for name, alone in ranks.codebook().items():
        assert results[0]["codebook"][name] == pytest.approx(alone, abs=1e-4), name


def test_an_error_on_the_first_rank_reaches_the_others(results):
    assert results[1]["refusal"] == ["rank 0 refuses", "field"]


def test_only_one_rank_publishes(results, folder):
    assert Workspace(Settings(workspace=folder / "workspace")).bundles.ids("codebook") == [
        results[1]["published"]
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_refused():
    with pytest.raises(Conflict, match="no GPU"):
        training_device(Settings(device="cuda"))

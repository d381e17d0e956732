import json
import socket
import subprocess
import sys

import numpy as np

from sightrank.registry.model_card import model_card
from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.checkpoint import load_learner
from tests.support.processes import environment, free_port
from tests.support.simulation import impressions, predictions, spec_for


def test_two_processes_train_the_same_model_as_one(tmp_path):
    log = spec_for(tmp_path, impressions(3_000)).data.log
    (path := tmp_path / "spec.toml").write_text(
        f'[data]\nlog = "{log}"\nlabel = "click"\nad_id = "ad"\nuser_id = "user"\n'
        '[features]\nstyle = { side = "ad", type = "category" }\n[train]\nepochs = 8\nbatch_size = 301\n'
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*torchrun, *loopback, "-m", "sightrank_cli", "train", path, "--json"],
        env=environment(tmp_path / "workspace", device="cpu", GLOO_SOCKET_IFNAME=socket.if_indextoname(1)),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    workspace, spec = Workspace(Settings(workspace=tmp_path / "workspace", device="cpu")), load_spec(path)
    assert workspace.bundles.ids("model") == [json.loads(done.stdout)["model"]]

    with load_training_data(workspace, spec) as training_data:
        trainer, rows = training_data.trainer(spec), training_data.rows
        learners = load_learner(workspace, model_card(workspace)), trainer.final(trainer.trial(rows), rows)[0]
        together, alone = (predictions(learner, trainer, rows).pctr for learner in learners)
    assert alone.std() > 0.05
    np.testing.assert_allclose(together, alone, atol=1e-4)

import json
import socket
import subprocess
import sys

import numpy as np
from safetensors.torch import load_file

from sightrank.registry.model_card import model_card
from sightrank.settings import Settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.checkpoint import load_learner
from tests.pipelines.test_parts import FEATURES, FRESH, LOG
from tests.support.processes import environment, free_port
from tests.support.simulation import impressions, predictions, spec_for

# The log is too small for a tower to be tried or to win, so that is forced.
WITH_BOTH_PARTS = """
import sys
from pathlib import Path
from safetensors.torch import save_file
from sightrank.settings import Settings
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.train import train
from sightrank_training.ctr import trainer
from sightrank_training.distributed import rank

def final(*arguments, fit=trainer.Trainer.final):
    learner, batcher = fit(*arguments)
    weights = dict(learner.named_parameters()) | {"table": learner.posterior.state}
    save_file(weights, Path(__file__).with_name(f"rank-{rank()}"))
    return learner, batcher

trainer._TOWER_FROM_ROWS, trainer.is_better, trainer.Trainer.final = 0, lambda *trials: True, final
train(Workspace(Settings()), Spec.model_validate_json(sys.argv[1]), warm_start=False, promote=True)
"""


def torchrun(folder, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launcher, *loopback, *arguments],
        env=environment(folder / "workspace", device="cpu", GLOO_SOCKET_IFNAME=socket.if_indextoname(1)),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_train_the_same_model_as_one(tmp_path):
    log = spec_for(tmp_path, impressions(3_000)).data.log
    (path := tmp_path / "spec.toml").write_text(
        f'[data]\nlog = "{log}"\nlabel = "click"\nad_id = "ad"\nuser_id = "user"\n'
        '[features]\nstyle = { side = "ad", type = "category" }\n[train]\nepochs = 8\nbatch_size = 301\n'
    )
    printed = torchrun(tmp_path, "-m", "sightrank_cli", "train", path, "--json")
    workspace, spec = Workspace(Settings(workspace=tmp_path / "workspace", device="cpu")), load_spec(path)
    assert workspace.bundles.ids("model") == [json.loads(printed)["model"]]

    with load_training_data(workspace, spec) as training_data:
        trainer, rows = training_data.trainer(spec), training_data.rows
        learners = load_learner(workspace, model_card(workspace)), trainer.final(trainer.trial(rows), rows)[0]
        together, alone = (predictions(learner, trainer, rows).pctr for learner in learners)
    assert alone.std() > 0.05
    np.testing.assert_allclose(together, alone, atol=1e-4)


def test_two_processes_keep_the_same_weights_with_pairs_and_a_tower(tmp_path):
    spec = spec_for(tmp_path, LOG, features=FEATURES, train={"epochs": 4, "batch_size": 512})
    (script := tmp_path / "both_parts.py").write_text(WITH_BOTH_PARTS)
    torchrun(tmp_path, script, spec.model_dump_json(exclude_none=True))
    first, second = (load_file(tmp_path / f"rank-{rank}") for rank in range(2))
    assert [name for name in first if not first[name].equal(second[name])] == []
    workspace = Workspace(Settings(workspace=tmp_path / "workspace", device="cpu"))
    assert model_card(workspace).details.parts == ("pairs", "tower")
    assert evaluate(workspace, spec_for(tmp_path, FRESH).data.log, None, None)["all"]["auc"] > 0.95

"""Times one trainer from CSV to a finished epoch, in a process of its own; the seconds go to a file."""

import sys
from pathlib import Path

import torch

from benchmarks.harness import seconds_each
from benchmarks.peers.dense_trainer import BATCH, train_one_epoch
from sightrank.settings import load_settings
from sightrank.spec import load_spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.training_loop import Plan

which, spec_path, out = sys.argv[1:]
spec = load_spec(Path(spec_path), ["model.kind=wide_deep", "train.epochs=1", f"train.batch_size={BATCH}"])


def ours():
    with load_training_data(Workspace(load_settings()), spec) as training_data:
        training_data.trainer(spec).fit(training_data.rows, Plan.of(spec.train, training_data.dataset.rows))


torch.optim.Adam([torch.zeros(1)])  # its first use imports a compiler, for either trainer
Path(out).write_text(str(seconds_each(ours if which == "ours" else lambda: train_one_epoch(spec.data.log))))

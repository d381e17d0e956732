"""Training: beside the usual recipe, at ten times the rows, and USM folded against as written."""

import sys
from copy import deepcopy
from functools import partial

import torch

from benchmarks.harness import SERVER_CORE, Usage, interleaved, pinned, seconds_each, usage
from benchmarks.peers.as_written import UnfoldedUsm
from benchmarks.peers.dense_trainer import BATCH
from benchmarks.workload import KINDS
from sightrank.registry.model_card import model_card
from sightrank.spec import load_spec
from sightrank_pipelines.training_data import load_training_data
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.checkpoint import load_learner
from sightrank_training.ctr.data.selection import rows_of


def measure(workloads):
    def epoch(which, millions):
        out, spec = workloads.folder / "seconds", workloads.categorical_spec(millions)
        used = usage(
            [sys.executable, "-m", "benchmarks.one_epoch", which, spec, out], workloads.folder / "epoch"
        )
        return Usage(float(out.read_text()), used.peak_bytes)

    def described(used):
        return f"{used.seconds:.1f} s, {used.peak_bytes / 1e6:,.0f} MB"

    one = interleaved({which: partial(epoch, which, 1) for which in ("ours", "usual")}, rounds=2)
    yield "wide_deep, CSV to one epoch of a million rows", described(one["ours"])
    yield (
        "the usual recipe",
        f"{described(one['usual'])}; ours is {one['usual'].seconds / one['ours'].seconds:.2f}×",
    )
    yield "ten million rows", described(epoch("ours", 10))
    yield "a USM step of 4,096 rows", _usm_steps(workloads)


def _usm_steps(workloads):
    workspace = workloads.deployment("usm").workspace()
    learner = load_learner(workspace, model_card(workspace))
    with load_training_data(workspace, load_spec(workloads.tag_spec(), KINDS["usm"])) as training_data:
        ads = training_data.dataset.encoded_ads(learner.encoders, workspace.encodings)
        batch = Batcher(learner, training_data.dataset, ads).batch(
            rows_of(next(iter(training_data.rows)), slice(BATCH))
        )
    table, unfolded = learner.posterior.means(batch.rows).requires_grad_(), deepcopy(learner.model)
    unfolded.usm = UnfoldedUsm(unfolded.usm)

    def logits(model):
        return model.train().score(batch.inputs, model.ad_tables(batch.ads, table), table)

    def step(model, optimizer):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            logits(model), batch.inputs["click"].float()
        ).backward()
        optimizer.step()

    torch.set_num_threads(1)
    torch.testing.assert_close(logits(learner.model), logits(unfolded), atol=1e-4, rtol=0)
    models = {"folded": learner.model, "written": unfolded}
    steps = {
        name: partial(step, model, torch.optim.Adam(model.parameters(), fused=True))
        for name, model in models.items()
    }
    with pinned(SERVER_CORE):
        times = interleaved({name: partial(seconds_each, work, 3) for name, work in steps.items()})
    folded, written = times.values()
    return f"{1e3 * folded:.0f} ms against {1e3 * written:,.0f} ms, {written / folded:.1f}×"

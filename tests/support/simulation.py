"""Simulated logs with a known truth, and quick ways to train on them."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from sightrank.api import Candidate, ScoreRequest
from sightrank.arrays import sigmoid
from sightrank.features.ads import EncoderVersions
from sightrank.settings import Settings
from sightrank.spec import Spec
from sightrank.storage.workspace import Workspace
from sightrank_pipelines.evaluate import evaluate
from sightrank_pipelines.training_data import load_training_data
from sightrank_service.service import Service
from sightrank_training.ctr.batches import Batcher
from sightrank_training.ctr.data.late_clicks import without_late_clicks
from sightrank_training.ctr.models.visual import CodebookWeights
from sightrank_training.ctr.predicting import score

DAY = 86_400
QUICK = {"epochs": 12, "batch_size": 1_024}


def impressions(rows, seed=0, day=0, users=range(40), ads=range(200), offset=-1.0):
    """Even users like even ads, and odd ones odd ads. `style` tells which an ad is; `truth` is the rate."""
    random = np.random.default_rng(seed)
    user, ad = random.choice(users, rows), random.choice(ads, rows)
    truth = sigmoid(offset + np.where(user % 2 == ad % 2, 1, -1) + 0.5 * np.sin(ad) + 0.5 * np.cos(user))
    return {
        "time": 1_767_225_600 + DAY * (day + np.arange(rows) / rows),
        "user": user,
        "ad": ad,
        "style": ad % 2,
        "truth": truth,
        "click": (random.random(rows) < truth).astype(int),
    }


def clicked(log, truth, seed=77):
    """The log with other true rates."""
    return log | {
        "truth": truth,
        "click": (np.random.default_rng(seed).random(len(truth)) < truth).astype(int),
    }


def joined(*days):
    return {name: np.concatenate([day[name] for day in days]) for name in days[0]}


def spec_for(folder, columns, data=(), **sections):
    """Writes a log, and gives its spec."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), log := folder / "log.parquet")
    roles = {"log": str(log), "label": "click", "ad_id": "ad", "user_id": "user", "time": "time"}
    defaults = {"features": {"style": {"side": "ad", "type": "category"}}, "train": QUICK}
    return Spec.model_validate(defaults | sections | {"data": roles | dict(data)})


@contextmanager
def training_data_for(folder, columns, data=(), **sections):
    spec = spec_for(folder, columns, data, **sections)
    with load_training_data(Workspace(Settings(workspace=folder / "workspace")), spec) as training_data:
        yield training_data


def trainer_for(training_data, **model):
    spec = training_data.dataset.spec
    return training_data.trainer(spec.model_copy(update={"model": spec.model.model_copy(update=model)}))


def with_noise_for_pictures(trainer, name="noise", width=32):
    random, ads = np.random.default_rng(0), len(trainer.ads["ad_categories"])
    sizes = [8, 4, 4]
    codewords = [torch.ones(size, width // 2 if place else width) for place, size in enumerate(sizes)]
    pictures = {
        "picture_vectors": random.normal(size=(ads, width)).astype(np.float32),
        "visual_ids": 1 + random.integers(sizes, size=(ads, 3), dtype=np.int32),
    }
    encoders = EncoderVersions(codebook=name, visual_ids=3, picture_width=width)
    return replace(
        trainer,
        encoders=encoders,
        codebook=CodebookWeights(width, codewords, True),
        ads=trainer.ads | pictures,
    )


def predictions(learner, trainer, rows):
    """As they would be served: for the average slot."""
    scored = score(learner, Batcher(learner, rows.dataset, trainer.ads), rows)
    return scored.rows._replace(pctr=sigmoid(scored.served_logits(learner.calibration)))


def fitted_on(folder, log, fresh, data=(), **sections):
    """The pCTRs for the `fresh` rows of a first model of `log`."""
    with training_data_for(folder, log, data, **sections) as past:
        trainer, rows = trainer_for(past), without_late_clicks(past.rows)
        learner, _ = trainer.final(trainer.trial(rows), rows)
    with training_data_for(folder, fresh, **sections) as future:
        return predictions(learner, trainer_for(future), future.rows).pctr


def ratio_on(workspace, folder, log):
    """The live model's clicks for a log, over the true number."""
    metrics = evaluate(workspace, spec_for(folder, log).data.log, None, None)["all"]
    return metrics["calibration"] * metrics["clicks"] / log["truth"].sum()


def scored_by(workspace, ads, **request):
    """The scoring engine's results, in the order of `ads`."""
    candidates = [Candidate(str(ad), 1) for ad in ads]
    response = asyncio.run(Service(workspace).engine.score(ScoreRequest(candidates, **request)))
    results = {result.ad_id: result for result in response.results}
    return [results[str(ad)] for ad in ads]
